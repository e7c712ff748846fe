"""A recipe resolved against its dataset and ranks. Whatever can be refused early is, here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vitscale.config.code import code_sources
from vitscale.config.keys import flatten
from vitscale.config.schema import Recipe, declared_keys
from vitscale.config.setting import on_resume
from vitscale.data.cache import ShardCache
from vitscale.data.index_store import HeldIndexes
from vitscale.data.manifest import Dataset
from vitscale.data.mixture import MixedReader, Order
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.evaluation.fewshot.task import FewshotTask
from vitscale.evaluation.splits import LabelledSplits
from vitscale.runs.folder import RunFolder, RunRecord
from vitscale.runs.lineage import DataPosition, Parent
from vitscale.training.best import check_best_metric
from vitscale.training.class_weights import class_weights
from vitscale.training.cost.layout import Layout, micro_batch_size
from vitscale.training.cost.objective_cost import ObjectiveCost
from vitscale.training.data.sampling import Sampling
from vitscale.training.objective import Objective, Setup, new_objective, objective_plugin
from vitscale.training.phases import Phase, phases
from vitscale.training.resume import check_resume, with_lineage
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
    data_position: DataPosition = field(default_factory=DataPosition)
    unscored: tuple[int, ...] = ()  # Of `data.holdout`, as found when the run began.
    sized: dict[str, float] = field(default_factory=dict)  # What the dataset's size has decided.

    @property
    def setup(self) -> Setup:
        model, names = self.model, (self.model.classes, self.dataset.classes)
        return Setup(self.recipe, model.architecture, model.preprocessing, None, *names)

    @property
    def described_model(self) -> ModelInfo:
        """With the settings that a run needs to continue the objective's own layers."""
        if not (keys := self.objective.inherited):
            return self.model
        settings = objective_plugin(self.recipe).fixed_settings()
        stored = {"name": self.recipe.train.objective, **{key: settings[key] for key in keys}}
        return self.model.model_copy(update={"objective": stored})

    @cached_property
    def objective(self) -> Objective:
        """One that answers questions about the job. Training makes its own, which holds state."""
        return new_objective(self.setup)

    @cached_property
    def sampling(self) -> Sampling:
        recipe, uses_labels = self.recipe, self.objective.uses_labels
        return Sampling(
            recipe.data, self.dataset, recipe.seed, uses_labels, self.indexes, self.unscored
        )

    @property
    def samples(self) -> int:
        """Of an epoch: with a mix, those of all its datasets."""
        return sum(size for size, *_ in self.sampling.sources)

    def training_samples(self) -> SplitReader | MixedReader:
        return self.sampling.training_reader()

    def validation_samples(self) -> SplitReader:
        return self.sampling.held_out_reader()

    @property
    def val_split(self) -> str | None:
        return self.sampling.val_split

    @property
    def cache(self) -> ShardCache | None:
        return self.sampling.cache

    @cached_property
    def order(self) -> Order:
        batch_size = self.data_position.order_batch_size or self.recipe.train.batch_size
        return self.sampling.order(batch_size, lanes=self.run_version > 1)

    def images_after(self, steps: int) -> int:
        return steps * self.recipe.train.batch_size + self.data_position.extra_images

    @property
    def validation_identity(self) -> str | None:
        """Scores with the same identity can be compared."""
        if not self.val_split:
            return None
        return f"{self.dataset.fingerprint(self.val_split)}, crop {self.model.preprocessing.crop}"

    @cached_property
    def steps(self) -> int:
        return self.recipe.train.total_steps(self.samples, self.data_position.extra_images)

    @property
    def warmup_steps(self) -> int:
        train = self.recipe.train
        return train.warmup_steps or round((train.warmup_fraction or 0) * self.steps)

    @property
    def micro_batch_size(self) -> int:
        return self.layout.micro_batch_size

    @property
    def accumulation(self) -> int:
        return self.layout.accumulation

    @cached_property
    def layout(self) -> Layout:
        wanted = self.recipe.train.micro_batch_size
        most = self.fitting if wanted == "auto" else wanted
        return Layout.of(self.objective, self.ranks, most, self.data_position.offset)

    @cached_property
    def cost(self) -> ObjectiveCost:
        return ObjectiveCost(self.objective)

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

    @cached_property
    def probe(self) -> FewshotTask | None:
        """The few-shot evaluation that runs during training."""
        wanted = self.recipe.fewshot
        if wanted.data is None:
            return None
        dataset = self._probed(wanted.data)
        return FewshotTask.of(dataset, wanted.split, wanted.shots, wanted.seeds)

    @cached_property
    def neighbours(self) -> LabelledSplits | None:
        """What k-NN is measured on during training."""
        wanted = self.recipe.knn
        if wanted.data is None:
            return None
        dataset = self._probed(wanted.data)
        return LabelledSplits.of(dataset, wanted.split, wanted.train_images, wanted.images)

    def _probed(self, root: str) -> Dataset:
        """If it is the training data too, then as the run sees that."""
        dataset = Dataset.open(root)
        is_own = dataset.root == self.dataset.root
        return dataset.at(self.dataset.manifest.appends) if is_own else dataset

    @cached_property
    def phases(self) -> list[Phase]:
        return phases(self.recipe.train, self.model.architecture, self.steps)

    @cached_property
    def validate_every(self) -> int:
        """By default, ten times in a run but not more than once an epoch."""
        epoch = math.ceil(self.samples / self.recipe.train.batch_size)
        return self.recipe.eval.every or max(epoch, self.steps // 10)

    @property
    def head_bias(self) -> float:
        """Sigmoid outputs start near 1 / classes: the paper's -10 on 21k and -6.9 on 1k.

        DeiT III, whose loss is `bce`, starts at 0.
        """
        if self.model.loss != "sigmoid" or self.recipe.train.loss == "bce":
            return 0.0
        return -math.log(len(self.model.classes) or 1)

    @cached_property
    def run(self) -> RunFolder:
        if run := RunFolder.of_recipe(self.recipe):
            return run
        raise UserError("The recipe has no run folder. Set run.dir.")

    @cached_property
    def code(self) -> dict[str, bytes]:
        """The source of the user's modules, by name."""
        return code_sources(self.recipe)

    @property
    def scored_on(self) -> dict[str, str]:
        """The fingerprint of the images that each of the run's evaluations scores."""
        found = {
            name: f"{task.dataset.fingerprint('train')} {task.dataset.fingerprint(task.split)}"
            for name, task in {"fewshot": self.probe, "knn": self.neighbours}.items()
            if task
        }
        if split := self.sampling.held_out_split:
            found["val"] = self.dataset.fingerprint(split)
        return found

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
            **self.sampling.identity,
            "init": self.init_fingerprint,
            **flatten(self.model.model_dump(mode="json")["architecture"], "model."),
            **{key: value for key, value in settings.items() if key in _FIXED_KEYS},
            **{
                f"{plugin.section}.{name}": value  # A dict stays whole, as its keys may change too.
                for plugin in filter(None, plugins)
                for name, value in plugin.fixed_settings().items()
            },
            **self.objective.identity(),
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
        self.sampling.check()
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
        compares = self.objective.extra_views() or self.objective.group_size > 1
        if compares and (recipe.augment.mixup or recipe.augment.cutmix):
            raise UserError(
                "The objective compares several views or images, which cannot be mixed. Set "
                "augment.mixup=0 and augment.cutmix=0."
            )
        if self.objective.result and recipe.train.average:
            raise UserError(
                f"The objective's result is its {self.objective.result}, so train.average cannot "
                "apply. Remove that from the recipe."
            )
        if recipe.plugins:
            from vitscale.training.checks.plugins import check_plugins

            check_plugins(self.objective)
        if recipe.eval.evaluator:
            self.sampling.held_out_reader()
        check_best_metric(self)
        _ = (
            self.probe,
            self.neighbours,
            self.phases,
            class_weights(self),
        )  # Each refuses what cannot work.
