"""plan, submit, doctor and env."""

import importlib
import json
import os
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from launch.commands import options
from launch.commands.options import DevicesOption, JsonOption, RecipeArgument
from launch.commands.training import split_recipe
from vitscale.console import log
from vitscale.errors import UserError


def plan(
    words: RecipeArgument = None,
    nodes: options.CountOption = 1,
    gpus_per_node: Annotated[
        int | None, Option(min=1, help="GPUs on each node.", show_default="8")
    ] = None,
    gpu: Annotated[
        str | None,
        Option(help="b200, h200, h100, a100, l40s, rtx-4090 and others.", show_default="h100"),
    ] = None,
    mfu: Annotated[
        float | None,
        Option(min=0.01, max=1, help="Assumed share of the peak rate.", show_default="0.4"),
    ] = None,
    network: Annotated[
        float, Option(metavar="GBIT", min=0.1, help="Network bandwidth per node, in Gbit/s.")
    ] = 400,
    samples: Annotated[int | None, Option(min=1, help="In place of the dataset's.")] = None,
    classes: Annotated[int | None, Option(min=1, help="In place of the dataset's.")] = None,
    as_json: JsonOption = False,
    tflops: Annotated[
        float | None, Option(min=0.001, help="The GPU's dense 16-bit peak, in TFLOP/s.")
    ] = None,
    gpu_memory: Annotated[
        float | None, Option(metavar="GB", min=0.1, help="The GPU's memory.")
    ] = None,
    link: Annotated[
        float | None, Option(metavar="GB", min=0.01, help="Bandwidth inside a node, in GB/s.")
    ] = None,
    measured: Annotated[
        str | None, Option(metavar="FILE", help="Extrapolate from `vitscale bench --json`.")
    ] = None,
) -> None:
    """Estimate a run's memory, traffic and GPU-hours, with no GPU."""
    from launch.bench.report import Report
    from launch.plan import Cluster, plan_facts, plan_text, workload
    from launch.speed import chosen_gpu
    from vitscale.recipes import load_recipe

    name, overrides = split_recipe("pretrain", words or [])
    work = workload(name, load_recipe(name, overrides), samples, classes)
    if measured and (gpu or mfu or tflops):
        raise UserError("--measured gives the GPU and its speed. Drop --gpu, --mfu and --tflops.")
    report = Report.read(measured) if measured else None
    if report:
        gpu, tflops = report.device, report.peak_tflops
        gpu_memory = gpu_memory or report.device_memory_gb
    shape = nodes, options.gpus_on_each_node(nodes, gpus_per_node, default=8)
    card = chosen_gpu(gpu, tflops, gpu_memory, link)
    facts = plan_facts(work, Cluster(*card, *shape, mfu or 0.4, network, report))
    print(json.dumps(facts, indent=1) if as_json else plan_text(facts), flush=True)
    for warning in facts["warnings"]:
        log.warning("%s", warning)


def submit(
    stage: Annotated[Literal["pretrain", "finetune"], Argument(metavar="pretrain|finetune")],
    words: RecipeArgument = None,
    nodes: options.CountOption = 1,
    gpus_per_node: options.GpusOption = None,
    cpus_per_gpu: options.CpusOption = None,
    partition: options.PartitionOption = None,
    account: options.AccountOption = None,
    time: options.TimeOption = None,
    after: options.AfterOption = None,
    sbatch: options.SbatchOption = None,
    setup: options.SetupOption = None,
    warning: options.WarningOption = None,
    max_crashes: options.CrashesOption = 3,
    dry_run: options.DryRunOption = False,
    mem: options.MemoryOption = None,
    container: options.ContainerOption = None,
    container_runtime: options.RuntimeOption = None,
    mount: options.MountOption = None,
) -> None:
    """Queue a SLURM job that requeues itself, and print its id."""
    from launch import slurm
    from launch.container import Container
    from launch.submit import check_dry_run, training_script
    from vitscale.recipes import load_recipe
    from vitscale.training.job import micro_batch_size

    name, overrides = split_recipe(stage, words or [])
    gpus_per_node = options.gpus_on_each_node(nodes, gpus_per_node, default=1)
    recipe, ranks = load_recipe(name, overrides), nodes * gpus_per_node
    micro_batch_size(recipe.train.batch_size, ranks, 1)
    if not after:  # Otherwise the dataset or the weights may not exist yet.
        check = partial(importlib.import_module(f"{stage}.job").plan, recipe, ranks)
        if dry_run:
            check_dry_run(check, [recipe])
        else:
            check()
    site = slurm.Site(partition, account, time, after or (), sbatch or (), setup or ())
    title = slurm.job_name(PurePosixPath(recipe.run.dir or name).name)
    image = Container.of(container, container_runtime, mount or (), name, [recipe], recipe.run.dir)
    shape = nodes, gpus_per_node, cpus_per_gpu, warning, max_crashes
    command = [stage, name, *overrides]
    script = training_script(title, command, site, *shape, memory=mem, container=image)
    print(script.rstrip() if dry_run else slurm.submit(title, script))


def doctor(
    context: typer.Context,
    words: RecipeArgument = None,
    devices: DevicesOption = None,
    as_json: JsonOption = False,
    gpus: Annotated[
        int | None,
        Option(min=1, help="Judge the network for a job of this size.", show_default="these ranks"),
    ] = None,
) -> None:
    """Check versions, devices, the network, the data, the run folder and MLflow.

    Give it the recipe and settings of your job, and start it as you will start that.
    """
    from launch.doctor import examine, findings_text
    from launch.local import local_ranks, run_ranks
    from vitscale.recipes import load_recipe
    from vitscale.world import World

    recipe = load_recipe(*split_recipe("pretrain", words or []))
    if (count := local_ranks(devices)) > 1:
        raise typer.Exit(run_ranks(context.obj, count))
    findings = examine(recipe, gpus)
    if World.from_environment().is_leader:
        listed = json.dumps([finding._asdict() for finding in findings], indent=1)
        print(listed if as_json else findings_text(findings))
        raise typer.Exit(any(finding.status == "fail" for finding in findings))


def env() -> None:
    """Print the variables that `deepspeed --hostfile` must pass on.

    Save them where the launcher looks: vitscale env > .deepspeed_env
    """
    from launch.environment import forwarded

    print("".join(f"{name}={value}\n" for name, value in forwarded(os.environ).items()), end="")
