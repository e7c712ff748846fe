"""Stops a job that would train on images that one of the source's own files lists as held out."""

import re
import zlib
from collections.abc import Collection, Mapping

import numpy as np

from data_prep.ambiguity import AmbiguousError
from data_prep.shard_job import NONE, TRAIN, ShardJob
from data_prep.spelling import TEST, file_key, is_same_split, split_spellings, split_word, words_of
from vitscale.errors import first_few


def stem_checksum(key: str) -> int:
    """A `file_key` in four bytes, so that those of millions of images can be held."""
    return zlib.crc32(key.encode(errors="surrogatepass"))


def check_split_lists(
    job: ShardJob, texts: Mapping[str, str | None], trained: np.ndarray, splits: Collection[str]
) -> None:
    """Stop if a file seems to list training images as held out.

    `texts` has what each file says, and `trained` the `stem_checksum` of each training image. A
    list of one of the `splits`, which the source has anyway, is no cause to stop.
    """
    lists: dict[str, str] = {}  # Of several versions, such as test1.txt and test2.txt, the first.
    held_out, has_opaque = [], False
    for path in sorted(texts, key=lambda path: (not path.endswith(".txt"), path)):
        text = texts[path] or ""
        words = {*map(str.strip, re.split(r"[\r\n\t,;|\"']", text)), *text.split()} - {""}
        if not (meant := _splits_meant(path, words)):
            continue
        is_new = not all(any(is_same_split(s, had) for had in (TRAIN, *splits)) for s in meant)
        # It may name its images by numbers that only another file explains.
        is_opaque = texts[path] is None or bool(words and re.fullmatch(r"[\d\s,;]+", text))
        if _names_some(words, trained):
            if is_new or meant == {TRAIN}:
                lists.setdefault(re.sub(r"\d+|\.\w+$", "", path), path)
        elif not is_opaque:
            continue
        elif is_new:
            has_opaque = True
        if is_new:
            held_out.append(path)
    if not held_out:
        return
    apart = "To keep them apart"
    if has_opaque and not set(held_out) & set(lists.values()):
        apart, lists = "To keep them apart, write their file names into test.txt", {"": "test.txt"}
    raise AmbiguousError(
        job,
        f"{first_few(held_out, 3)} may list held-out images, which would go into train.",
        {
            apart: {"split_lists": (*job.split_lists, *lists.values())},
            "To train on them all": {"split_lists": (*job.split_lists, NONE)},
        },
    )


def _splits_meant(path: str, words: set[str]) -> set[str]:
    """The splits that a file is about.

    They show in its name, in a column of splits, or in a heading such as is_valid.
    """
    name = path.rpartition("/")[2].rpartition(".")[0]
    meant = {split_word(name)} if split_word(name) else set(map(split_word, words_of(name)))
    short = [word.lower() for word in words if re.fullmatch(r"[A-Za-z_]{3,20}", word)]
    cells = {split for word in short for split in split_spellings([word]).values()}
    flags = {s for w in short if w.startswith("is") for s in split_spellings([w[2:]]).values()}
    if len(cells) > 1:
        meant |= cells
    if flags or (not any(meant) and re.search("split|partition", name, re.IGNORECASE)):
        meant |= flags - {TRAIN} or {TEST}
    return set(filter(None, meant))


def _names_some(words: set[str], trained: np.ndarray) -> bool:
    keys = np.array([stem_checksum(file_key(word)) for word in words], np.uint32)
    by_chance = len(keys) * len(trained) / 2**32
    return len(np.unique(trained[np.isin(trained, keys)])) > 10 * by_chance
