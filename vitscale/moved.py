"""Keeps the names of earlier releases importable after their code has moved or been renamed."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each old module, and the modules that now hold its names. An empty entry was only a package.
MOVED: dict[str, str | tuple[str, ...]] = {
    "data_prep.archives": "data_prep.sources.archives",
    "data_prep.check": "data_prep.images",
    "data_prep.commit": "data_prep.stages.commit",
    "data_prep.items": "data_prep.sources.items",
    "data_prep.job": "data_prep.shard_job",
    "data_prep.labels": "data_prep.labels.matching",
    "data_prep.layout": "data_prep.layout.pattern",
    "data_prep.merge": "data_prep.stages.merge",
    "data_prep.numbering": "data_prep.labels.numbering",
    "data_prep.parquet": "data_prep.sources.parquet",
    "data_prep.parts": "data_prep.stages.check",
    "data_prep.plan": "data_prep.stages.plan",
    "data_prep.publish": ("data_prep.stages.publish", "data_prep.top_files"),
    "data_prep.scan": "data_prep.stages.scan",
    "data_prep.shards": "data_prep.stages.write",
    "data_prep.sources": "data_prep.sources.source",
    "data_prep.survey": "data_prep.layout.survey",
    "data_prep.webdatasets": "data_prep.sources.webdatasets",
    "finetune.job": "finetune.finetuning",
    "launch.commands": (),
    "launch.commands.cluster": "launch.cli.cluster",
    "launch.commands.data": "launch.cli.data",
    "launch.commands.models": ("launch.cli.models", "launch.cli.prediction"),
    "launch.commands.options": "launch.cli.flags",
    "launch.commands.scoring": "launch.cli.scoring",
    "launch.commands.sweeps": "launch.cli.sweeps",
    "launch.commands.training": "launch.cli.training",
    "launch.describe": "launch.cli.describe",
    "launch.plan": "launch.planning.estimate",
    "launch.shard_jobs": "launch.slurm.shard_jobs",
    "launch.slurm": "launch.slurm.sbatch",
    "launch.srun": "launch.slurm.srun",
    "launch.submit": "launch.slurm.training_jobs",
    "launch.sweep": (),
    "launch.sweep.fairness": "launch.sweeps.fairness",
    "launch.sweep.record": "launch.sweeps.record",
    "launch.sweep.results": "launch.sweeps.results",
    "launch.sweep.running": "launch.sweeps.running",
    "launch.sweep.trials": "launch.sweeps.trials",
    "pretrain.job": "pretrain.pretraining",
    "vitscale.config": (
        "vitscale.config.schema",
        "vitscale.config.data_settings",
        "vitscale.config.model_settings",
        "vitscale.config.setting",
        "vitscale.config.keys",
    ),
    "vitscale.documents": "vitscale.storage.documents",
    "vitscale.embedding": "vitscale.evaluation.features",
    "vitscale.evaluation": "vitscale.evaluation.accuracy",
    "vitscale.fewshot": (),
    "vitscale.fewshot.probe": "vitscale.evaluation.fewshot.probe",
    "vitscale.fewshot.scoring": "vitscale.evaluation.fewshot.scoring",
    "vitscale.fewshot.task": "vitscale.evaluation.fewshot.task",
    "vitscale.hardware": "vitscale.distributed.hardware",
    "vitscale.inference": "vitscale.evaluation.inference",
    "vitscale.prediction": "vitscale.evaluation.prediction",
    "vitscale.recipes": "vitscale.config.recipes",
    "vitscale.signed_reads": "vitscale.storage.signed_reads",
    "vitscale.storage": "vitscale.storage.locations",
    "vitscale.tables": "vitscale.storage.tables",
    "vitscale.tracking": "vitscale.runs.tracking",
    "vitscale.training.engine": "vitscale.training.zero.engine",
    "vitscale.training.group": ("vitscale.distributed.group", "vitscale.distributed.devices"),
    "vitscale.training.job": ("vitscale.training.datasets", "vitscale.training.sampling"),
    "vitscale.training.lock": "vitscale.runs.lock",
    "vitscale.training.memory": "vitscale.training.cost.memory",
    "vitscale.training.meter": ("vitscale.training.cost.meter", "vitscale.distributed.devices"),
    "vitscale.training.metrics": "vitscale.runs.metrics",
    "vitscale.training.muon": "vitscale.training.optim.muon",
    "vitscale.training.objective": "vitscale.training.supervised",
    "vitscale.training.optimizers": (
        "vitscale.training.optim.optimizers",
        "vitscale.training.optim.schedule",
    ),
    "vitscale.training.run_folder": "vitscale.runs.folder",
    "vitscale.training.state": "vitscale.training.zero.state",
    "vitscale.training.stop": "vitscale.distributed.signals",
    "vitscale.weights.description": (
        "vitscale.data.preprocessing",
        "vitscale.runs.folder",
        "vitscale.runs.origin",
    ),
    "vitscale.weights.files": ("vitscale.weights.hub",),
    "vitscale.weights.layouts": (
        "vitscale.weights.families.reading",
        "vitscale.weights.families.hf.exchange",
        "vitscale.weights.families.google",
        "vitscale.weights.families.timm.exchange",
        "vitscale.weights.families.timm.resnets",
    ),
    "vitscale.weights.loading": "vitscale.runs.loading",
    "vitscale.weights.mlflow_export": "vitscale.evaluation.mlflow_export",
    "vitscale.weights.mlflow_model": "vitscale.evaluation.mlflow_model",
    "vitscale.weights.origin": "vitscale.runs.origin",
    "vitscale.weights.readings": (
        "vitscale.weights.families.reading",
        "vitscale.weights.families.hf.exchange",
        "vitscale.weights.families.google",
        "vitscale.weights.families.timm.exchange",
        "vitscale.weights.families.timm.resnets",
    ),
    "vitscale.world": "vitscale.distributed.world",
}
# For an old module, the names that have changed as well.
RENAMED = {
    "data_prep.plan": {"Plan": "ShardPlan"},
    "finetune.job": {"plan": "resolve_job"},
    "pretrain.job": {"plan": "resolve_job"},
    "vitscale.tracking": {"try_to": "ask_or_warn"},
}


class _MovedModules(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # The latter is a folder of stale bytecode.
            return ModuleSpec(name, _OldName(), is_package=not MOVED[name])
        # The name is still in use, for what has stayed or for the package that the module became.
        run = spec.loader.exec_module

        def run_then_forward(module: ModuleType) -> None:
            run(module)
            _forward(module)

        spec.loader.exec_module = run_then_forward  # type: ignore[method-assign]
        return spec


class _OldName(Loader):
    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if isinstance(home := MOVED[name], str) and name not in RENAMED:
            sys.modules[name] = import_module(home)
        else:
            _forward(module)


def _forward(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_look_up, module)


def _look_up(old: ModuleType, name: str) -> Any:
    homes, renamed = MOVED[old.__name__], RENAMED.get(old.__name__, {})
    homes = (homes,) if isinstance(homes, str) else homes
    if name == "__all__":  # For `import *`.
        found = (each for home in (old, *map(import_module, homes)) for each in vars(home))
        return [each for each in (*found, *renamed) if not each.startswith("_")]
    is_submodule = PathFinder.find_spec(name, vars(old).get("__path__", []))
    for home in () if is_submodule or name.startswith("_") else map(import_module, homes):
        if hasattr(home, renamed.get(name, name)):
            return getattr(home, renamed.get(name, name))
    raise AttributeError(f"module {old.__name__!r} has no attribute {name!r}")


def install() -> None:
    sys.meta_path.insert(0, _MovedModules())
