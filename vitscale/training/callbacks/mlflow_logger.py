"""Mirrors a run's metrics to MLflow."""

from vitscale.config.keys import flatten
from vitscale.config.schema import Recipe
from vitscale.errors import Stopped
from vitscale.runs.metrics import Row
from vitscale.runs.tracking import STOPPED, Tracker
from vitscale.training.callback import Callback, Step
from vitscale.training.job import Job


class MLflowLogger(Callback):
    """Has a thread follow the rows of metrics.jsonl, so that no step waits. For the leader."""

    def __init__(self) -> None:
        self._tracker: Tracker | None = None

    def pre_train(self) -> None:
        trainer, job, run = self.trainer, self.trainer.job, self.trainer.run
        if not self._tracker:
            self._tracker = new_tracker(job, job.recipe, run.id, run.rows, trainer.tags)

    def post_step(self, step: Step) -> None:
        self._follow()

    def close(self, error: BaseException | None) -> None:
        if self._tracker:
            self._follow()
            failure = STOPPED if isinstance(error, Stopped) else "FAILED"
            self._tracker.close(failure if error else "FINISHED")

    def _follow(self) -> None:
        """Gives the tracker the current list of rows.

        A rollback replaces the list, and so does an evaluation that was put off.
        """
        assert self._tracker
        self._tracker.follow_instead(self.trainer.run.rows)


def new_tracker(
    job: Job, recipe: Recipe, run_id: str, rows: list[Row], tags: dict[str, str]
) -> Tracker:
    """A tracker of the job, as started with `recipe`. It adds the job's own to the `tags`."""
    params = flatten(recipe.model_dump(mode="json", exclude={"sweep"}))
    params |= {key: value for key, value in job.experiment.items() if key != "init"}
    params["ranks"] = job.ranks
    tags |= {"vitscale.dataset": job.experiment["dataset"], "vitscale.run": str(job.run.root)}
    if parent := job.parent:
        tags |= {"vitscale.parent": parent.path, "vitscale.parent_step": str(parent.step)}
        if parent.id:
            tags["vitscale.parent_id"] = parent.id
    return Tracker(job.recipe.tracking, run_id, job.run.root.name, params, tags, rows)
