"""A recipe resolved against its dataset and ranks. Whatever can be refused early is, here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vitscale.config.data_settings import DataSettings
from vitscale.config.keys import flatten
from vitscale.config.schema import Recipe, declared_keys
from vitscale.config.setting import on_resume
from vitscale.data.cache import ShardCache
from vitscale.data.index_store import HeldIndexes
from vitscale.data.manifest import Dataset, Shard
from vitscale.data.mixture import MixedOrder, MixedReader, whole_weights
from vitscale.data.order import SampleOrder
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.evaluation.fewshot.task import FewshotTask
from vitscale.runs.folder import RunFolder, RunRecord
from vitscale.runs.lineage import Course, Parent
from vitscale.storage.locations import Location
from vitscale.training.best import check_best_metric
from vitscale.training.class_weights import class_weights
from vitscale.training.cost.layout import Layout
from vitscale.training.datasets import Mixed, check_labels, mixed_with
from vitscale.training.objective import Objective, Setup, new_objective, objective_plugin
from vitscale.training.phases import Phase, phases
from vitscale.training.steering import check_resume, with_lineage
from vitscale.weights.description import ModelInfo

_FIXED_KEYS = {key for key, each in declared_keys().items() if on_resume(each) == "fixed"}

# What a stage hands its job to: `session.train`, or anything that takes the same arguments.
Trainer = Callable[..., None]


@dataclass(frozen=True)
class Job:
    stage: str
    recipe: Recipe
    dataset: Dataset
    model: ModelInfo
    ranks: int
    init_fingerprint: str | None = None
    fitting: int = 1  # The largest micro-batch that the devices hold, once they are known.
    indexes: HeldIndexes | None = None  # The node's copy, once the job has started.
    parent: Parent | None = None  # These two come from the run's record, or from `fork`.
    course: Course = field(default_factory=Course)

    @property
    def setup(self) -> Setup:
        return Setup(self.recipe, self.model.architecture, self.model.preprocessing)

    @cached_property
    def objective(self) -> Objective:
        """One that answers questions about the job. Training makes its own, which holds state."""
        return new_objective(self.setup)

    @property
    def samples(self) -> int:
        """Of an epoch: with a mix, those of all its datasets."""
        return sum(size for size, *_ in self.sources)

    @property
    def mixed(self) -> tuple[Mixed, ...]:
        return mixed_with(self.dataset)

    @cached_property
    def sources(self) -> list[tuple[int, bool, float]]:
        """Each dataset's samples, whether its shards are shuffled, and its share of a batch."""
        data = self.recipe.data
        total = data.weight + sum(each.weight for each in self.mixed)
        own = (
            sum(map(len, self._parts[0])),
            self.dataset.split(data.train_split).shuffled,
            data.weight / total,
        )
        return [own, *((m.split.samples, m.split.shuffled, m.weight / total) for m in self.mixed)]

    @cached_property
    def _parts(self) -> tuple[list[range], list[range]]:
        """Each append is divided on its own, so that it moves no earlier image in or out."""
        data = self.recipe.data
        first, *later = self.dataset.split(data.train_split).parts
        divided = [parts_of_train(first, data), *(_divided(size, data) for size in later)]
        return [trained for trained, _ in divided], [held for _, held in divided]

    @property
    def _holdout(self) -> list[range] | None:
        return self._parts[1] if self.recipe.data.holdout else None

    def training_samples(self) -> SplitReader | MixedReader:
        split = self.recipe.data.train_split
        readers = [SplitReader(self.dataset, split, self.cache, self._parts[0], self.indexes)]
        if not self.mixed:
            return readers[0]
        readers += [
            SplitReader(each.dataset, each.split_name, self.cache, indexes=self.indexes)
            for each in self.mixed
        ]
        numbers = {name: number for number, name in enumerate(self.dataset.classes)}
        others = ([numbers[name] for name in each.dataset.classes] for each in self.mixed)
        return MixedReader(readers, [range(len(self.dataset.classes)), *others])

    def validation_samples(self) -> SplitReader:
        assert self.val_split
        return SplitReader(self.dataset, self.val_split, self.cache, self._holdout, self.indexes)

    @property
    def shards(self) -> list[Shard]:
        """Those that are trained on, and then those that are validated on."""
        splits = dict.fromkeys(filter(None, (self.recipe.data.train_split, self.val_split)))
        first, *rest = map(self.dataset.split, splits)
        ordered = (first, *(each.split for each in self.mixed), *rest)
        return [shard for split in ordered for shard in split.shards]

    @cached_property
    def sample_bytes(self) -> float:
        splits = self.dataset.split(self.recipe.data.train_split), *(m.split for m in self.mixed)
        shares = zip(splits, self.sources, strict=True)
        return sum(share * split.bytes / split.samples for split, (*_, share) in shares)

    @cached_property
    def order(self) -> SampleOrder | MixedOrder:
        seed, lanes = self.recipe.seed, self.run_version > 1
        batch_size = self.course.order_batch_size or self.recipe.train.batch_size
        if self.mixed:
            return MixedOrder.for_training(self.sources, seed, batch_size, lanes)
        ((size, shuffled, _),) = self.sources
        return SampleOrder.for_training(size, seed, batch_size, shuffled, lanes)

    @property
    def order_identity(self) -> dict[str, Any]:
        """The part of the experiment that decides the sequence of samples."""
        data, weights = self.recipe.data, whole_weights([share for *_, share in self.sources])
        mix = [
            f"{each.dataset.fingerprint(each.split_name)} at {weight / sum(weights):.6f}"
            for each, weight in zip(self.mixed, weights[1:], strict=True)
        ]
        return {
            "dataset": self.dataset.fingerprint(data.train_split),
            "data.mix": ", ".join(mix) or None,
            "data.holdout": data.holdout,
            "data.subset": data.subset,
            "seed": self.recipe.seed,
        }

    def images_after(self, steps: int) -> int:
        return steps * self.recipe.train.batch_size + self.course.extra_images

    @property
    def validation_identity(self) -> str | None:
        """Scores with the same identity can be compared."""
        if not self.val_split:
            return None
        return f"{self.dataset.fingerprint(self.val_split)}, crop {self.model.preprocessing.crop}"

    @cached_property
    def steps(self) -> int:
        return self.recipe.train.total_steps(self.samples, self.course.extra_images)

    @property
    def warmup_steps(self) -> int:
        train = self.recipe.train
        return train.warmup_steps or round((train.warmup_fraction or 0) * self.steps)

    @cached_property
    def micro_batch_size(self) -> int:
        train = self.recipe.train
        most = self.fitting if train.micro_batch_size == "auto" else train.micro_batch_size
        return micro_batch_size(train.batch_size, self.ranks, most)

    @property
    def accumulation(self) -> int:
        return self.layout.accumulation

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.recipe, self.ranks, self.micro_batch_size)

    def compiles(self, on_gpu: bool) -> bool:
        """Compiled blocks draw other random numbers, so a run that began eagerly stays so."""
        model = self.recipe.model
        if self.recipe.train.compile == "auto" and (model.dropout or model.drop_path):
            return self.layout.compiles(on_gpu) and self.run_version > 1
        return self.layout.compiles(on_gpu)

    @cached_property
    def run_version(self) -> int:
        """Of the format that the run was begun in, which decides its samples and random draws."""
        if self.parent:
            return self.parent.version
        return self.run.version() if self.recipe.run.dir else RunRecord.VERSION

    @property
    def val_split(self) -> str | None:
        """The split that accuracy is measured on."""
        return self._held_out_split if self.objective.uses_labels else None

    @property
    def _held_out_split(self) -> str | None:
        data = self.recipe.data
        return data.train_split if data.holdout else data.val_split or self.dataset.held_out_split()

    def evaluator_samples(self) -> SplitReader:
        if self.val_split:
            return self.validation_samples()
        if not self._held_out_split:
            raise UserError(
                f"eval.evaluator needs images to evaluate on, and {self.dataset.root} has no "
                "held-out split. Set data.val_split or data.holdout."
            )
        return SplitReader(self.dataset, self._held_out_split, only=self._holdout)

    @cached_property
    def probe(self) -> FewshotTask | None:
        """The few-shot evaluation that runs during training."""
        wanted = self.recipe.fewshot
        if wanted.data is None:
            return None
        dataset = Dataset.open(wanted.data)
        if dataset.root == self.dataset.root:
            dataset = dataset.at(self.dataset.manifest.appends)
        return FewshotTask.of(dataset, wanted.split, wanted.shots, wanted.seeds)

    @cached_property
    def phases(self) -> list[Phase]:
        return phases(self.recipe.train, self.model.architecture, self.steps, self.objective.flops)

    @cached_property
    def validate_every(self) -> int:
        """By default, ten times in a run but not more than once an epoch."""
        epoch = math.ceil(self.samples / self.recipe.train.batch_size)
        return self.recipe.eval.every or max(epoch, self.steps // 10)

    @property
    def head_bias(self) -> float:
        """Sigmoid outputs start near 1 / classes: the paper's -10 on 21k and -6.9 on 1k."""
        return -math.log(len(self.model.classes) or 1) if self.model.loss == "sigmoid" else 0.0

    @cached_property
    def run(self) -> RunFolder:
        if self.recipe.run.dir is None:
            raise UserError("The recipe has no run folder. Set run.dir.")
        return RunFolder(Location.of(self.recipe.run.dir))

    @cached_property
    def cache(self) -> ShardCache | None:
        data = self.recipe.data
        if data.cache_dir is None:
            return None
        limit = round(data.cache_gb * 1e9)
        return ShardCache(self.dataset.root, self.shards, data.cache_dir, limit)

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """Everything that decides what the run computes."""
        recipe = self.recipe
        settings = flatten(recipe.model_dump(mode="json"))
        plugins = [
            objective_plugin(recipe),
            *map(recipe.plugin, ("loss", "optimizer", "transform")),
        ]
        return {
            "stage": self.stage,
            **self.order_identity,
            "init": self.init_fingerprint,
            **flatten(self.model.model_dump(mode="json")["architecture"], "model."),
            **{key: value for key, value in settings.items() if key in _FIXED_KEYS},
            **{
                f"{plugin.section}.{name}": value  # A dict stays whole, as its keys may change too.
                for plugin in filter(None, plugins)
                for name, value in plugin.fixed_settings().items()
            },
            "train.steps": self.steps,
            "transfer.interpolation": recipe.transfer.interpolation
            or getattr(self.model.architecture, "interpolation", "bilinear"),
            "train.cooldown_steps": recipe.train.cooldown_steps,
            "train.warmup_steps": self.warmup_steps,
            "train.clip": recipe.deepspeed.get("gradient_clipping", recipe.train.clip),
        }

    def is_finished(self) -> bool:
        """Not so if it lengthens a run that had finished."""
        record = self.run.is_finished() and self.run.record()
        return bool(record and record.setting("train.steps") == self.steps)

    def tracked(self, recipe: Recipe) -> tuple[dict[str, Any], dict[str, str]]:
        """Its parameters and tags in MLflow, when it is started with `recipe`."""
        params = flatten(recipe.model_dump(mode="json", exclude={"sweep"}))
        params |= {key: value for key, value in self.experiment.items() if key != "init"}
        tags = {"vitscale.dataset": self.experiment["dataset"], "vitscale.run": str(self.run.root)}
        if parent := self.parent:
            tags |= {"vitscale.parent": parent.path, "vitscale.parent_step": str(parent.step)}
            tags |= {"vitscale.parent_id": parent.id} if parent.id else {}
        return params, tags

    def checked(self) -> "Job":
        """Raise a UserError unless the job can start. Nothing is written."""
        job = with_lineage(self)
        job._check_settings()
        check_resume(job)
        return job

    def _check_settings(self) -> None:
        recipe = self.recipe
        micro_batch_size(recipe.train.batch_size, self.ranks, 1)
        if recipe.data.holdout and recipe.data.val_split:
            raise UserError(
                "Both data.holdout and data.val_split say what to validate on. Keep one: "
                "add data.holdout=0 to use the split."
            )
        if self.objective.uses_labels:
            check_labels(self.dataset)
        if recipe.train.cooldown_steps > self.steps:
            raise UserError(
                f"train.cooldown_steps={recipe.train.cooldown_steps} is longer than the run, "
                f"which has {self.steps} steps."
            )
        shape = self.model.architecture
        if shape.kind != "vit" and (recipe.train.fp8 or recipe.train.attention != "auto"):
            raise UserError("train.fp8 and train.attention are for a Transformer, not a ResNet.")
        if recipe.train.fp8 and shape.width % 16:
            raise UserError(f"train.fp8 needs a width divisible by 16, not {shape.width}.")
        if self.val_split:
            validated = {shard.sha256 for shard in self.dataset.split(self.val_split).shards}
            for each in self.mixed:
                if any(shard.sha256 in validated for shard in each.split.shards):
                    raise UserError(
                        f"{each.section} would train on the images that the run validates on. "
                        "Leave it out, or validate on another split."
                    )
        if self.objective.extra_views() and (recipe.augment.mixup or recipe.augment.cutmix):
            raise UserError(
                "The objective takes several views of an image, which cannot be mixed. Set "
                "augment.mixup=0 and augment.cutmix=0."
            )
        if recipe.plugins:
            from vitscale.training.plugin_checks import check_plugins

            check_plugins(self.objective)
        if recipe.eval.evaluator:
            self.evaluator_samples()
        check_best_metric(self)
        _ = self.probe, self.phases, class_weights(self)  # Each refuses what cannot work.


def micro_batch_size(batch_size: int, ranks: int, at_most: int) -> int:
    """The largest micro-batch up to `at_most` that divides a rank's share of the batch."""
    share, rest = divmod(batch_size, ranks)
    if rest:
        nearest = " or ".join(str(n * ranks) for n in (share, share + 1) if n)
        raise UserError(
            f"{ranks} ranks cannot divide train.batch_size={batch_size} evenly. "
            f"Use a batch of {nearest}, or a number of ranks that divides it."
        )
    return next(n for n in range(min(at_most, share), 0, -1) if share % n == 0)


def parts_of_train(samples: int, data: DataSettings) -> tuple[range, range]:
    """What is trained on, and what is held out. Each subset contains the smaller ones."""
    trained, held = _divided(samples, data)
    if not trained:
        raise UserError(f"data.holdout={data.holdout} leaves no image to train on.")
    return trained, held


def _divided(samples: int, data: DataSettings) -> tuple[range, range]:
    rest = samples - math.ceil(round(data.holdout * samples, 6))
    return range(min(rest, max(1, round(data.subset * rest)))), range(rest, samples)
