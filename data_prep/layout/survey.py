"""Notes what a source holds as it is listed, and refuses layouts that could be misread."""

import re
from collections import Counter, defaultdict

from data_prep.layout.doubts import ClassFolders, warn_of_class_sizes, warn_of_odd_labels
from data_prep.layout.pattern import Folder, Layout, folder_of, layout_option
from data_prep.layout.side_files import SideFiles
from data_prep.shard_job import ShardJob
from data_prep.sources.source import LABELLED_KINDS, Piece, as_labelled
from data_prep.spelling import is_mask_of
from vitscale.console import counted, log
from vitscale.data.images import HEIC_REMEDY, reads_heic
from vitscale.data.manifest import UNLABELLED
from vitscale.errors import UserError, first_few
from vitscale.storage.locations import Location


class Survey:
    def __init__(self, job: ShardJob) -> None:
        self._job, self._source = job, Location.of(job.source)
        self.has_labelled_shards = False
        self.layout: Layout | None = None  # Set early if the labels need it.
        self.known_classes: list[str] | None = None  # A folder with such a name is in no doubt.
        self.images: Counter[Folder] = Counter()
        self.tars: dict[Folder, Piece] = {}
        self._loose: set[Folder] = set()  # The folders of images that are in no inner archive.
        self._archives: dict[Folder, str] = {}  # The inner archives with images, and their names.
        self.shards: dict[str, Piece] = {}
        self.others = SideFiles()
        self._labels: dict[tuple[Folder, str | None], Counter[str]] = defaultdict(Counter)
        self._heic = 0
        self._last_image = ""
        self._masks: Counter[Folder] = Counter()  # Files that follow the image that they annotate.

    def add(self, piece: Piece) -> None:
        self.has_labelled_shards |= piece.kind in LABELLED_KINDS
        if piece.kind in (*LABELLED_KINDS, "tar"):
            self.shards[piece.name] = as_labelled(piece)
        if piece.kind == "tar":
            self.tars[folder_of(piece)] = piece
            self._archives[folder_of(piece)] = piece.name
        elif piece.kind == "image":
            self.images[folder := folder_of(piece)] += 1
            if piece.packed_in:
                self._archives[tuple(piece.packed_in.split("/"))] = f"The archive {piece.packed_in}"
            else:
                self._loose.add(folder)
            self._heic += piece.name[-5:].lower() in (".heic", ".heif")
            if is_mask_of(piece.name, self._last_image):
                self._masks[folder] += 1
            self._last_image = piece.name
            self.add_labels(piece)
        elif piece.kind == "other":
            # Notes and lists, as in a meta/ folder, say nothing of where the classes are.
            self.others.add(piece)

    def add_labels(self, piece: Piece) -> None:
        if piece.labels:
            self._labels[folder_of(piece), piece.split].update(piece.labels)

    def find_layout(self, only: str | None, by_class: bool) -> Layout:
        folders = {*self.images, *self.tars}
        if not folders:
            if format := self.others.unread_format():
                raise UserError(f"{self._source} holds no image files.\n{format}")
            raise self._no_classes()
        if self._job.layout is not None:
            return Layout.of_pattern(self._job.layout, folders, only)
        return Layout.of_folders(folders, only, by_class)

    def conclude(self) -> tuple[Layout, dict[str, set[str]]]:
        """The layout, and each split's classes if they are known before its images are read."""
        if self.has_labelled_shards:
            return self._of_shards(), {}
        job, folders = self._job, {*self.images, *self.tars}
        if job.unlabelled and folders and job.layout is None:
            layout = Layout.of_unlabelled(folders, job.split)
        else:
            layout = self.layout or self.find_layout(job.split, by_class=not job.labels)
        layout.unlabelled = job.unlabelled or self._is_bare(folders)
        if not (job.labels or layout.unlabelled):
            self._check_class_folders(layout)
        counts = self.class_counts(layout)
        first = counts[layout.split_names[0]]
        if not first:
            raise self._no_classes()
        if job.labels and not self.known_classes:
            warn_of_class_sizes(first, "If that is wrong, name the labels with --label-column.")
            warn_of_odd_labels(first, job.labels)
        elif len(first) > 1 and not (self.known_classes or self.tars or job.layout):
            warn_of_class_sizes(first, self._remedy())
        self._warn_of_what_is_left_out(layout)
        return layout, {split: set(names) for split, names in counts.items()}

    def class_counts(self, layout: Layout) -> dict[str, Counter[str]]:
        """By split. A tar counts as one image."""
        counts: dict[str, Counter[str]] = {split: Counter() for split in layout.split_names}
        if self._job.labels:
            for (folder, listed), labels in self._labels.items():
                if split := layout.place(folder)[0] if listed is None else listed:
                    counts[split].update(labels)
            return counts
        for folder, count in (self.images + Counter(self.tars.keys())).items():
            split, name = layout.place(folder)
            if split and name:
                counts[split][name] += count
        return counts

    def _check_class_folders(self, layout: Layout) -> None:
        classes: dict[str, dict[str, set[Folder]]] = defaultdict(lambda: defaultdict(set))
        for folder in (*self.images, *self.tars):
            split, name, below, _ = layout.locate(folder)
            if split and name:
                classes[split][name].add(below)
        first, *held_out = layout.split_names
        if not classes[first]:
            return
        # Tiny-ImageNet has val/images, and others test/unknown.
        layout.classless = [
            split
            for split in held_out
            if len(classes[split]) < 2
            and classes[split].keys().isdisjoint(classes[first])
            and classes[split].keys().isdisjoint(self.known_classes or ())
        ]
        if self._job.layout is not None or classes[first].keys() & set(self.known_classes or ()):
            return
        folders = ClassFolders(layout, classes[first], self._remedy())
        packed = {layout.place(folder)[1]: name for folder, name in self._archives.items()}
        if packed.keys() >= classes[first].keys() and not self._loose:
            folders.check_tars(any(tar.note == "samples" for tar in self.tars.values()))
        unpacked = {name for _, name in map(layout.place, self._loose) if name}
        if unpacked and (odd := [packed[name] for name in packed if name and name not in unpacked]):
            raise UserError(
                f"{odd[0]} would become a class, but looks like an archive of many. Move it "
                "away, or shard it by itself."
            )
        if self._masks.total() > max(1, self.images.total() / 100):
            log.warning(
                "Files in %s are named like the masks of other images, but are taken as samples. "
                "To leave them out, list the others with --labels; to keep them, add %s.",
                first_few(("/".join(folder) for folder in self._masks), 3),
                layout_option(*layout.pattern),
            )
        folders.check({path.rpartition("/")[2] for path in self.others.paths})

    def _is_bare(self, folders: set[Folder]) -> bool:
        """Whether the images lie in no folder, with nothing to say that they have classes."""
        job, existing = self._job, self._job.existing()
        if folders != {()} or job.labels or job.classes:
            return False
        if existing is None:
            log.warning(
                "%s has no class folders, so the dataset will have no labels, and serve only "
                "masked patch prediction. If there is a label file, add --labels %s.",
                *(self._source, self.others.label_file() or "FILE"),
            )
        return existing is None or existing.classes == [UNLABELLED]

    def _of_shards(self) -> Layout:
        job, shards = self._job, self.shards.values()
        if job.labels:
            raise UserError(f"{self._source} carries its own labels. Leave out --labels.")
        if job.layout is not None:
            raise UserError("--layout is for folders. Pick shards with a pattern: 'FOLDER/*.tar'.")
        if not job.unlabelled and all(s.kind == "parquet" and s.note for s in shards):
            raise UserError(next(iter(shards)).note)
        if folders := sorted("/".join(folder) for folder in self.images if folder):
            raise UserError(
                f"{self._source} holds labelled shards, and also images in {first_few(folders)}. "
                "Move one kind away, or name the shards with a pattern such as 'FOLDER/*.tar'."
            )
        # A repository on the hub may hold several versions, each with its own train-00000.
        firsts = [s for s in shards if re.search(r"(^|\D)0+(-of-\d+)?\.[a-z.]+$", s.name)]
        homes = {(folder_of(shard), shard.name.rpartition("/")[0]) for shard in firsts}
        if len(homes) > len({split for split, _ in homes}):
            log.warning(
                "The shards in %s are merged, and may be versions of one dataset. To take one, "
                "give its folder as the source.",
                first_few(sorted({home or "." for _, home in homes})),
            )
        layout = Layout.of_shards({folder_of(shard) for shard in shards}, job.split)
        return layout.model_copy(update={"unlabelled": job.unlabelled})

    def _warn_of_what_is_left_out(self, layout: Layout) -> None:
        job, left = self._job, Counter[str]()
        for folder, count in self.images.items():
            split, name = layout.place(folder)
            if split and not name and split not in layout.classless and not job.labels:
                left["/".join(folder) or "."] += count
        if job.layout is None and left.total() > max(1, self.images.total() / 100):
            log.warning(
                "%s in %s are left out, as the source is read with %s. Add that to the command if "
                "it is right, or else another pattern.",
                *(
                    counted(left.total(), "image"),
                    first_few(left, 3),
                    layout_option(*layout.pattern),
                ),
            )
        if layout.classless:
            tables = {split: self.others.label_file(split) for split in layout.classless}
            split = max(reversed(tables), key=lambda split: bool(tables[split]))
            log.warning(
                "The images of %s have no classes, and are left out. To add a split, run this "
                "command again with --split %s --labels %s.",
                *(" and ".join(layout.classless), split, tables[split] or "FILE"),
            )
        above = {folder[:depth] for folder in self._loose for depth in range(1, len(folder))}
        if twice := sorted("/".join(folder) for folder in self._archives if folder in above):
            log.warning(
                "Both the folder %s and an archive of its name are read. If one is a copy of the "
                "other, move it out of the source.",
                first_few(twice),
            )
        if zips := [path for path in self.others.paths if path.lower().endswith(".zip")]:
            log.warning(
                "%s lies beside unpacked images, and is not opened. If its images are others, "
                "unpack it too.",
                first_few(zips),
            )
        if self._heic and not reads_heic():
            log.warning("%s will be rejected. %s", counted(self._heic, "file"), HEIC_REMEDY)
        is_one_split = layout.splits is None and not (job.labels or job.split or layout.unlabelled)
        if is_one_split and (lists := self.others.held_out_lists(self._source)):
            log.warning(
                "All images go into train, though %s may list held-out ones. To keep them apart, "
                "give each split's list with --labels and --split; otherwise add --split train.",
                first_few(lists, 3),
            )

    def _no_classes(self) -> UserError:
        return UserError(
            f"{self._source} has no class folders with images in them.\n"
            f"The layout is SOURCE/CLASS/IMAGE or SOURCE/SPLIT/CLASS/IMAGE, or as in --layout.\n"
            f"{self._remedy()}"
        )

    def _remedy(self) -> str:
        return (
            f"To give the classes in a file, add --labels {self.others.label_file() or 'FILE'}; "
            "if the images have none, add --unlabelled."
        )
