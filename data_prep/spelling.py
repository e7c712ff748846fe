"""What the names of folders and files commonly mean."""

import re
from collections import Counter
from collections.abc import Collection

from data_prep.shard_job import TRAIN, VAL

TEST = "test"
HELD_OUT = "held out"  # A word, such as eval, that is used both for validation and for testing.
VALIDATION = (VAL, "validation", "valid")

_SPLIT_WORDS = {
    **dict.fromkeys(("trainval", "training", "train", "trn"), TRAIN),
    **{word: word for word in VALIDATION},
    **dict.fromkeys(("validating", "validate", "vali", "dev"), VAL),
    **dict.fromkeys(("testing", "test", "tst"), TEST),
    **dict.fromkeys(("evaluation", "eval", "holdout", "heldout"), HELD_OUT),
}
_IMAGES = r"(jpe?g|png)?(images?|imgs?)|jpe?gs?|pngs?|photos|pictures|pics|rgb|data|leftimg8bit"
_FILLER = re.compile(rf"{_IMAGES}|sets?|datasets?|splits?|files|folder|dir|all|final|x|v|\d+")
_SPLIT = re.compile(rf"({'|'.join(_SPLIT_WORDS)})(?:{_FILLER.pattern})?")
_ANNOTATIONS = re.compile(
    r"masks?|annotations?|anns?|labels?|gts?|gtfine|gtcoarse|groundtruths?|truth|segmentations?"
    r"|segs?|trimaps?|depths?|targets?"
)
_PART = re.compile(
    r"(.*[\W_])?(part|shard|batch|chunk|vol|volume|archive|subset|set|data|dataset|images|imgs"
    r"|train|val|validation|test)[\W_]*\d+([\W_]*of[\W_]*\d+)?",
    re.IGNORECASE,
)
_BATCH = re.compile(
    r"(.*[\W_])?(part|shard|batch|chunk|fold|split|train)([\W_]*\d+|[\W_]+[a-z]{1,2})"
    r"|\d{4}[-_.]\d\d[-_.]\d\d.*",
    re.IGNORECASE,
)
_INPUTS = re.compile(r"frames?|inputs?|scans?|slices?|tiles?|patches|originals?|raw|sources?")
_MASK_FILE = re.compile(
    r"(.+?)[-_. ](mask|gt|seg|segmentation|label|labels|anno|annotation|depth)([-_]?\d+)?\.\w+",
    re.IGNORECASE,
)
_VERSION = re.compile(
    r"originals?|orig|raw|resized|cropped|augmented|aug|(pre)?processed|thumbnails?|thumbs|colou?r"
    r"|gr[ae]yscale|segmented|backup|copy|full|\d+x\d+|\d+px"
)


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_word(name: str) -> str | None:
    """The split that a name such as Training, val2017 or seg_test mentions, if it is only one."""
    return _split_and_rest(name)[0]


def split_spellings(names: Collection[str]) -> dict[str, str]:
    """Those of some neighbouring names that are splits, as bullet_train and test_tube are not.

    Beside the split's word a name may have only filler, or the words that another split has.
    """
    parsed = {name: _split_and_rest(name) for name in names if not is_annotation_folder(name)}
    sharers = Counter(rest for split, rest in set(parsed.values()) if split)
    return {
        n: split for n, (split, rest) in parsed.items() if split and (sharers[rest] > 1 or not rest)
    }


def is_filler(name: str) -> bool:
    """Whether a name, such as images or data_256, says nothing about what the images show."""
    words = words_of(name)
    return not all(map(str.isdecimal, words)) and all(map(_FILLER.fullmatch, words))


def is_image_folder(name: str) -> bool:
    words = words_of(name)
    return bool(re.fullmatch(_IMAGES, "".join(words))) or (
        bool({"images", "imgs"}.intersection(words)) and not is_annotation_folder(name)
    )


def is_annotation_folder(name: str) -> bool:
    words = words_of(name)
    if words[:1] == ["seg"] and len(words) > 1:  # As in seg_train, a well-known set of scenes.
        words = words[1:]
    return any(map(_ANNOTATIONS.fullmatch, ["".join(words), *words]))


def are_numbered_parts(names: Collection[str]) -> bool:
    """Such as part_1 and part_2, into which a large download is cut."""
    return len(names) > 1 and all(map(_PART.fullmatch, names))


def are_all_parts(names: Collection[str]) -> bool:
    """Numbered parts with none missing, as the sizes images_256 and images_512 are not."""
    if not are_numbered_parts(names):
        return False
    columns = zip(*(re.findall(r"\d+", name)[::-1] for name in names), strict=False)
    numbers = ({int(number) for number in column} for column in columns)
    return any(len(each) == len(names) == max(each) - min(each) + 1 for each in numbers)


def are_batches(names: Collection[str]) -> bool:
    """Such as fold_0, part_a, a date, or the first digits of a hash."""
    if len(names) < 2:
        return False
    if all(re.fullmatch(r"[0-9a-f]{2,3}", name) for name in names):
        are_mixed = all(
            any(re.match(form, n) for n in names) for form in (r"\d+[a-f]", r"[a-f]+\d")
        )
        return are_mixed and len(set(map(len, names))) == 1
    return are_numbered_parts(names) or all(map(_BATCH.fullmatch, names))


def are_images_and_annotations(names: Collection[str]) -> bool:
    """Such as frames and labels."""
    annotations = [name for name in names if is_annotation_folder(name)]
    others = [name for name in names if name not in annotations]
    images = [name for name in others if is_image_folder(name) or _INPUTS.fullmatch(name.lower())]
    return bool(annotations and images) and 2 * len(annotations + images) > len(names)


def is_mask_of(file: str, neighbour: str) -> bool:
    """As scan_mask.png is of scan.png."""
    stem = neighbour.rpartition(".")[0]
    match = _MASK_FILE.fullmatch(file) if file.startswith(stem) else None
    return bool(match and match[1] == stem)


def are_versions(names: Collection[str]) -> bool:
    """Such as original and resized."""

    def is_version(name: str) -> bool:
        words = [word for word in words_of(name) if not _FILLER.fullmatch(word)]
        return bool(_VERSION.fullmatch("".join(words) or name.lower())) or is_filler(name)

    return len(names) > 1 and all(map(is_version, names))


def _split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    found, rest = set(), []
    for word in words_of(name):
        if match := _SPLIT.fullmatch(word):
            found.add(_SPLIT_WORDS[match[1]])
        elif not _FILLER.fullmatch(word):
            rest.append(word)
    if TRAIN in found:
        found -= set(VALIDATION)  # train_val is what a final model trains on.
    return found.pop() if len(found) == 1 else None, tuple(rest)
