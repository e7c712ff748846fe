"""Refuses a sweep whose trials could not be compared with each other."""

from pathlib import PurePosixPath
from typing import Any

from vitscale.errors import UserError
from vitscale.runs.origin import locate_weights
from vitscale.storage.locations import Location
from vitscale.training.job import Job
from vitscale.weights.description import is_foreign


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
    for job in jobs:
        if job.run.is_finished():
            then, now = _scoring(job, recorded=True), _scoring(job, recorded=False)
            if changed := [key for key in now if then.get(key, now[key]) != now[key]]:
                key = changed[0]
                raise UserError(
                    f"{job.run.root} was scored with {key} {then[key]}, which is {now[key]} now. "
                    "Restore that setting, or choose another run.dir."
                )


def _scoring(job: Job, recorded: bool) -> dict[str, Any]:
    """What a single run may change when it resumes, although its scores depend on it."""
    recipe = job.run.recipe() if recorded else job.recipe
    split = recipe.data.val_split or job.dataset.held_out_split()
    settings: dict[str, Any] = {"data.val_split": split, "eval.crop": recipe.eval.crop}
    if (probe := recipe.fewshot).data:
        settings["fewshot.data"] = PurePosixPath(probe.data).name  # It may have moved.
        settings |= {"fewshot.split": probe.split, "fewshot.seeds": probe.seeds}
    return settings
