"""Refuses a sweep whose trials could not be compared with each other."""

from pathlib import PurePosixPath
from typing import Any

from vitscale.config.keys import flatten
from vitscale.data.multi_label import is_multi_label
from vitscale.errors import UserError
from vitscale.runs.folder import RunFolder
from vitscale.runs.origin import is_foreign, locate_weights, step_of
from vitscale.storage.locations import Location
from vitscale.training.datasets import by_section
from vitscale.training.job import Job


def check_fairness(jobs: list[Job]) -> None:
    for init in {job.recipe.init for job in jobs}:
        if init and not is_foreign(init):
            folder, _ = locate_weights(init)
            if folder.parent.parent.url == Location.of(init).url and folder.name.startswith(
                "step-"
            ):
                raise UserError(
                    f"{init} has not finished, so later trials would start from later weights. "
                    f"Copy {folder}, and give the copy as init."
                )
    _check_starts(jobs)
    seen: dict[object, int] = {}
    for job in jobs:
        parent = RunFolder(Location.of(job.recipe.fork)) if job.recipe.fork else None
        if parent and parent.record() and not parent.is_finished():
            raise UserError(
                f"{parent.root} has not finished, so later trials could begin at a later step. "
                "Give one of its checkpoints as fork."
            )
        for section, used in by_section(job.dataset).items():
            asked, version = (
                flatten(job.recipe.model_dump())[f"{section}.version"],
                used.manifest.appends,
            )
            if asked is None and (first := seen.setdefault(used.root, version)) != version:
                raise UserError(
                    f"{used.root} has grown since some of the trials began. To train the rest on "
                    f"the same images, add {section}.version={min(first, version)}."
                )
    for job in jobs:
        if job.run.is_finished():
            then, now = _scoring(job, recorded=True), _scoring(job, recorded=False)
            if changed := [key for key in now if then.get(key, now[key]) != now[key]]:
                key = changed[0]
                raise UserError(
                    f"{job.run.root} was scored with {key} {then[key]}, which is {now[key]} now. "
                    "Restore that setting, or choose another run.dir."
                )


def _check_starts(jobs: list[Job]) -> None:
    """A finished run goes on if it is lengthened."""
    steps: dict[str, int] = {}
    for job in jobs:
        record, source = job.run.record(), job.recipe.fork or job.recipe.init
        step = job.parent.step if job.parent else record.init_step if record else step_of(source)
        if source and step is not None and (other := steps.setdefault(source, step)) != step:
            raise UserError(
                f"Some trials would start from step {other} of {source}, and others from step "
                f"{step}. Name its checkpoint at step {min(step, other)} instead, in a new run.dir."
            )


def _scoring(job: Job, recorded: bool) -> dict[str, Any]:
    """What a single run may change when it resumes, although its scores depend on it."""
    recipe = job.run.recipe() if recorded else job.recipe
    split = recipe.data.val_split or job.dataset.held_out_split()
    settings: dict[str, Any] = {"data.val_split": split, "eval.crop": recipe.eval.crop}
    settings["eval.multi_label"] = is_multi_label(job.dataset, recipe.eval.multi_label)
    if (probe := recipe.fewshot).data:
        settings["fewshot.data"] = PurePosixPath(probe.data).name  # It may have moved.
        settings |= {"fewshot.split": probe.split, "fewshot.seeds": probe.seeds}
    if (knn := recipe.knn).data:
        settings["knn.data"] = PurePosixPath(knn.data).name
        settings |= {
            f"knn.{key}": getattr(knn, key) for key in ("split", "k", "train_images", "images")
        }
    return settings
