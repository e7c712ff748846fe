"""What the leader keeps of a run: its lock, its folder, metrics.jsonl, MLflow and the log."""

import math
import time
from contextlib import ExitStack, closing

from vitscale.config.metrics import metric_logged_as
from vitscale.console import counted, duration, log, progress
from vitscale.data.demand import cache_warning
from vitscale.distributed.world import World
from vitscale.errors import DamagedFileError
from vitscale.evaluation.metrics.intervals import logged_interval, shown
from vitscale.runs.copies import publish_best
from vitscale.runs.folder import checkpoint_folder
from vitscale.runs.init import init_name, init_of, keep_copy_of_init
from vitscale.runs.lock import RunLock
from vitscale.runs.metrics import MetricsFile, Row
from vitscale.runs.origin import step_of
from vitscale.runs.tracking import Tracker
from vitscale.storage.locations import MissingFileError
from vitscale.training.best import unnamed_test_split
from vitscale.training.collapse import feature_collapse
from vitscale.training.data.datasets import by_section
from vitscale.training.job import Job
from vitscale.training.resume import check_resume, lengthen
from vitscale.training.steps import Steps
from vitscale.training.validation import SCORE_KEYS
from vitscale.weights.description import Description, Progress
from vitscale.weights.tensors import read_tensors

# The log says so when ranks have waited this share of the time for their loader, for this long.
STARVED_SHARE, STARVED_SECONDS = 0.2, 30.0


class Journal:
    """On other ranks it is never opened, and its methods do nothing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._resources, self._records = ExitStack(), ExitStack()
        self._tags: dict[str, str] = {}
        self._lock: RunLock | None = None
        self._metrics: MetricsFile | None = None
        self._fed_at: float | None = None
        self._patience = STARVED_SECONDS
        self._at_start: Row = {}
        self._has_collapsed = False
        self.status = "FAILED"  # As MLflow will show it, unless the loop knows better.

    def open(self) -> bool:
        """Take the run folder. Returns whether the run has already finished."""
        job = self._job
        self._lock = self._resources.enter_context(closing(RunLock(job.run.root)))
        if not check_resume(job):
            self._begin()
        self._run_id = job.run.id
        if not job.run.is_finished():
            self._record_start()
        if job.is_finished() and _results_are_whole(job):
            reached = Description.read(job.run.final).progress
            if job.recipe.train.keep_best and not unnamed_test_split(job, reached.best_metric):
                publish_best(job.run, reached)
            return True
        if job.recipe.init and not Description.is_in(job.run.init):
            keep_copy_of_init(job.recipe)
        return False

    def settle_length(self, step: int) -> None:
        """Only now that the run can go on may a new length replace its results."""
        if lengthen(self._job, step):
            self._record_start()

    def start(self, step: int) -> None:
        """Continue the records after `step`."""
        job = self._job
        rows = self._open_records(step)
        params, tags = job.tracked(job.recipe)
        params["ranks"] = job.ranks
        self._tags |= tags
        names = self._run_id, job.run.root.name
        self._tracker = Tracker(job.recipe.tracking, *names, params, self._tags, rows)
        self._resources.callback(lambda: self._tracker.close(self.status))

    def rewind(self, step: int) -> None:
        """Drop the records after `step`."""
        self._records.close()
        self._tracker.follow_instead(self._open_records(step))

    def announce_best(self, reached: Progress) -> None:
        job, step = self._job, reached.best_step
        if self._metrics and step and job.recipe.train.keep_best:
            metric, folder, rows = reached.best_metric, job.run.best, self._metrics.rows
            row = next((row for row in rows if row["step"] == step), {})
            value = _shown(row | {metric: reached.best_value}, metric)
            log.info("The best %s was %s at step %d, in %s", metric, value, step, folder)

    def warn(self, message: str) -> None:
        if self._lock:
            log.warning("%s", message)

    def tag(self, key: str, value: str) -> None:
        """In MLflow."""
        self._tags[key] = value

    def advise(self, steps: Steps, world: World, device: str) -> None:
        """Warn of whatever will make this job slow."""
        if not world.is_leader:
            return
        job, on_gpu = self._job, device == "cuda"
        doubts = job.layout.warnings(job.cost.blocks, steps.image_seconds if on_gpu else None)
        if on_gpu and steps.workers < min(steps.cores_needed, 16):
            doubts.append(
                f"Each GPU has {counted(steps.workers, 'loader worker')}, and may need "
                f"{steps.cores_needed}. Give each rank more cores (--cpus-per-gpu, data.workers), "
                "or shard with --short-side."
            )
        epochs = job.images_after(job.steps) / job.samples
        if job.sampling.cache and (
            doubt := cache_warning(job.sampling.cache.held_share, world.nodes, epochs)
        ):
            doubts.append(doubt)
        for doubt in doubts:
            log.warning("%s", doubt)

    def stepped(self) -> None:
        if self._metrics:
            self._advance(1)

    def record_start(self, measures: Row) -> None:
        """Step 0 has a row only for k-NN, with no loss. Otherwise its measures join step 1's."""
        if self._metrics and "knn_top1" in measures:
            self._add({"step": 0, "loss": math.nan, "epoch": 0, **measures})
            log.info("step 0/%d%s", self._job.steps, self._scores(measures))
        else:
            self._at_start = {f"initial_{key}": value for key, value in measures.items()}

    def record(self, row: Row) -> None:
        if self._metrics:
            self._add(row | self._at_start if row["step"] == 1 else row)
            log.info("%s", self._line(row) + self._scores(row))
            self._watch_loader(row["data_wait"])
            if row.keys() & {"knn_top1", "effective_rank"}:
                self._watch_features(self._metrics.rows, row)

    def lacks_scores(self, step: int) -> bool:
        """Whether the last row is of that step, and has none of a validation's results."""
        row = self._metrics.rows[-1] if self._metrics and self._metrics.rows else {}
        return row.get("step") == step and not any(key.startswith(SCORE_KEYS) for key in row)

    def add_scores(self, scores: Row) -> None:
        """To the last row."""
        assert self._metrics
        self._metrics.complete(scores)
        self._tracker.follow_instead(self._metrics.rows)
        log.info("Validated step %d%s", self._metrics.rows[-1]["step"], self._scores(scores))

    def _add(self, row: Row) -> None:
        assert self._metrics and self._lock
        self._metrics.add({**row, "restarts": self._lock.number - 1, "time": round(time.time(), 3)})

    def _watch_features(self, earlier: list[Row], row: Row) -> None:
        """It warns when a collapse begins, and at the end."""
        doubt = feature_collapse(earlier, row)
        if doubt and (row["step"] == self._job.steps or not self._has_collapsed):
            log.warning("Step %d: %s", row["step"], doubt)
            self.tag("vitscale.collapsed_at", str(row["step"]))
        self._has_collapsed = bool(doubt)

    @property
    def lock_is_lost(self) -> bool:
        return bool(self._lock and self._lock.lost)

    def before_write(self) -> None:
        """A checkpoint may be written only by the lock's holder, and after its metrics."""
        if self._lock and self._metrics:
            self._lock.check()
            self._metrics.flush()

    def close(self) -> None:
        if self._lock:
            self._lock.failed = self.status == "FAILED"
        with self._resources:
            self._records.close()

    def _begin(self) -> None:
        job = self._job
        job.run.begin(
            job.experiment,
            job.recipe,
            parent=job.parent,
            data_position=job.data_position,
            unscored=job.unscored,
            data_versions={
                key: each.manifest.appends for key, each in by_section(job.dataset).items()
            },
            init_step=step_of(job.recipe.init and init_of(job.recipe)),
        )

    def _record_start(self) -> None:
        job = self._job
        job.run.record_start(
            job.experiment,
            job.recipe,
            job.code,
            init=init_name(job.recipe),
            scored_on=job.scored_on,
        )

    def _open_records(self, step: int) -> list[Row]:
        job = self._job
        assert self._lock
        self._metrics = MetricsFile(job.run.metrics, step, self._lock.check)
        self._records.callback(self._metrics.close)
        bar = progress(job.stage, job.steps, step, plain_lines=False)
        self._advance = self._records.enter_context(bar)
        return self._metrics.rows

    def _line(self, row: Row) -> str:
        steps, rate = self._job.steps, row["images_per_second"]
        left = (steps - row["step"]) * self._job.recipe.train.batch_size / rate
        return (
            f"step {row['step']:>{len(str(steps))}}/{steps}  loss {row['loss']:.4f}  "
            f"lr {row['lr']:.1e}  {rate:,.{0 if rate >= 10 else 2}f} images/s  "
            f"{duration(left)} left"
        )

    def _scores(self, row: Row) -> str:
        scores = {"val_top1": "top-1", "val_average_top1": "averaged"}
        if "val_exact_match" in row:  # The data is multi-label.
            scores = {"val_map": "mAP", "val_average_map": "averaged", "val_macro_f1": "macro F1"}
        elif "val_top1" in row and abs(row["val_top1"] - row["val_balanced_accuracy"]) > 0.01:
            scores["val_balanced_accuracy"] = "balanced accuracy"
        scores |= {f"fewshot_{n}": f"{n}-shot" for n in self._job.recipe.fewshot.shots}
        scores |= {"knn_top1": "k-NN", "effective_rank": "effective rank"}
        scores |= {key: key for key in row if key.startswith("eval_")}
        if best := self._job.recipe.train.best_metric:
            scores.setdefault(best, best)
        return "".join(f"  {name} {_shown(row, key)}" for key, name in scores.items() if key in row)

    def _watch_loader(self, share_waited: float) -> None:
        now = time.monotonic()
        if share_waited < STARVED_SHARE or self._fed_at is None:  # A first row has the start-up.
            self._fed_at = now
        elif now - self._fed_at >= self._patience:
            self._fed_at, self._patience = now, 4 * self._patience + 60
            log.warning(
                "The loader is the bottleneck: a rank waits for it %.0f%% of the time. Give it "
                "more cores (data.workers), shards made with --short-side, or data.cache_dir.",
                100 * share_waited,
            )


def _shown(row: Row, key: str) -> str:
    return shown(row[key], logged_interval(row, key), metric_logged_as(key).form)


def _results_are_whole(job: Job) -> bool:
    """Damaged weights are written again from the last checkpoint, if that is still there."""
    try:
        for folder in [job.run.final, *[job.run.averaged] * bool(job.recipe.train.average)]:
            for file in Description.read(folder).files:
                read_tensors(folder, file)
    except (DamagedFileError, MissingFileError) as error:
        if not Description.is_in(checkpoint_folder(job.run.root, job.steps)):
            raise DamagedFileError(
                f"{error}\nThe run has finished, and its last checkpoint is gone. Restore either "
                f"from a copy, or move {job.run.final} away to train on from what is left."
            ) from None
        log.warning("%s Writing the weights again from the last checkpoint.", error)
        return False
    return True
