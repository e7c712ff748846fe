"""Refuses to score a probe on images that the weights were trained on."""

import shlex
from collections.abc import Iterator
from contextlib import suppress

from vitscale.console import counted, log
from vitscale.data.copies import find_copies
from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.runs.folder import RunFolder
from vitscale.runs.origin import run_of
from vitscale.storage.locations import Location
from vitscale.training.data.datasets import open_dataset
from vitscale.training.data.sampling import Sampling


def check_probe(weights: str, dataset: Dataset, split: str) -> None:
    """Refuses a split with copies in the training data of the weights' run or its ancestors."""
    held = SplitReader(dataset, split)
    for run in _lineage(run_of(weights)):
        for trained, name in _training_images(run):
            # Sharding has kept a dataset's own splits apart.
            is_own = trained.root.resolved() == dataset.root.resolved() and name != split
            if not is_own and (leak := describe_leak(trained, held, dataset, split)):
                raise UserError(
                    f"{run.root} was trained on {leak}\n"
                    "To match a benchmark that has the same overlap, add --keep-copies."
                )


def describe_leak(
    trained: SplitReader, held: SplitReader, dataset: Dataset, split: str
) -> str | None:
    """The copies of `held` that `trained` has, if any, and the command that leaves them out."""
    if not (copies := find_copies(trained, held)):
        return None
    copy, original = min(copies.items())
    words = [str(trained.root), "NEW_DATASET", "--exclude", str(dataset.root / split)]
    return (
        f"{counted(len(copies), 'copy', 'copies')} of held-out images of {dataset.root} ({split}), "
        f"whose scores would be too good. For example, {trained.describe(copy)} is "
        f"{held.describe(original)}.\n"
        f"Train on a dataset without them:\n  vitscale shard {shlex.join(words)}"
    )


def _lineage(run: RunFolder | None) -> Iterator[RunFolder]:
    """A run and the runs that it started from, as far back as they are still there."""
    seen = set()
    while run and (record := run.record()) and record.id not in seen:
        seen.add(record.id)
        yield run
        start, run = record.init or run.recipe().init, None
        if record.parent:
            run = RunFolder(Location.of(record.parent.path))
        elif start:
            with suppress(UserError):
                run = run_of(start)


def _training_images(run: RunFolder) -> list[tuple[SplitReader, str]]:
    """A reader for each of a run's training datasets, and the name of the split."""
    recipe, record = run.recipe(), run.record()
    if recipe.eval.keep_copies or not record:
        return []
    place = recipe.run.model_copy(update={"dir": run.root.url})  # The run may have moved.
    recipe, split = recipe.model_copy(update={"run": place}), recipe.data.train_split
    with suppress(UserError):
        dataset = open_dataset(recipe)
        if dataset.fingerprint(split) == record.setting("dataset"):
            sampling = Sampling(recipe.data, dataset, recipe.seed, uses_labels=False)
            names = split, *(each.split_name for each in sampling.mixed)
            return list(zip(sampling.training_readers(), names, strict=True))
    log.info("The training data of %s is not here, so it is not searched for copies.", run.root)
    return []
