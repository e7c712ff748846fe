"""sweep."""

import json
from typing import Annotated

import typer
from typer import Option

from launch.commands import options
from launch.commands.training import split_recipe, train_here
from vitscale.console import log
from vitscale.errors import UnhealthyRunError, UserError
from vitscale.world import World


def sweep(
    context: typer.Context,
    words: options.RecipeArgument = None,
    devices: options.DevicesOption = None,
    table: Annotated[bool, Option("--table", help="Rank what has finished; run nothing.")] = False,
    as_json: options.JsonOption = False,
    slurm: Annotated[
        bool, Option("--slurm", help="Queue an array, and print the id of the job that ranks it.")
    ] = False,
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
    trial: Annotated[str | None, Option(hidden=True)] = None,
    ranks: Annotated[int | None, Option(hidden=True)] = None,
    mem: options.MemoryOption = None,
    container: options.ContainerOption = None,
    container_runtime: options.RuntimeOption = None,
    mount: options.MountOption = None,
) -> None:
    """Train at every combination of KEY=A,B,C and rank the runs; the same command resumes.

    The fine-tuning recipes bring the paper's grid of rates, and the studies their own.
    """
    from launch import slurm as queue
    from launch.container import Container
    from launch.local import local_ranks
    from launch.submit import check_dry_run, training_script
    from launch.sweep.fairness import check_fairness
    from launch.sweep.record import check_folder, open_parent, publish
    from launch.sweep.results import Results, metric_of
    from launch.sweep.running import run_here, table_script
    from launch.sweep.trials import Sweep
    from vitscale.training.job import micro_batch_size

    name, overrides = split_recipe("finetune", words or [])
    whole = Sweep.of(name, overrides)
    if trial is not None:
        chosen = whole.trial(trial)
        return train_here(chosen.stage, chosen.words, devices, ranks, context.obj)
    if World.is_launched() and not table:  # A container's hooks can make any task a rank.
        raise UserError("A sweep starts its own ranks. Run it with no launcher, or with --slurm.")
    site = queue.Site(partition, account, time, after or (), sbatch or (), setup or ())
    if table and slurm:
        raise UserError("--table runs nothing, and --slurm queues the trials. Keep one.")
    for_sbatch = dry_run or mem or container or container_runtime or mount or site != queue.Site()
    if not slurm and (for_sbatch or nodes * (gpus_per_node or 1) > 1):
        raise UserError("--dry-run, --nodes and the other options for sbatch need --slurm.")

    gpus_per_node = options.gpus_on_each_node(nodes, gpus_per_node, default=1)
    recipes = [each.recipe for each in whole.trials]
    count = nodes * gpus_per_node if slurm else 1 if table else local_ranks(devices)
    for recipe in recipes:
        micro_batch_size(recipe.train.batch_size, count, 1)
    # With --after, the dataset or the weights may not exist yet.
    jobs = [] if after or dry_run else whole.plan(count)
    if dry_run and not after:
        check_dry_run(lambda: jobs.extend(whole.plan(count)), recipes)
    check_folder(whole)
    check_fairness(jobs)
    if jobs and metric_of(whole, jobs).startswith("val_") and jobs[0].val_split == "test":
        log.warning("A winner chosen on the test split scores too well on it. Use data.holdout.")

    if slurm:
        title, given = queue.job_name(whole.root.name), [name, *overrides]
        root = whole.root.url
        image = Container.of(container, container_runtime, mount or (), name, recipes, root)
        command = ["sweep", *given, *([] if dry_run else open_parent(whole))]
        shape = nodes, gpus_per_node, cpus_per_gpu, warning, max_crashes
        names = [each.name for each in whole.trials]
        script = training_script(title, command, site, *shape, names, mem, image)
        array = None if dry_run else queue.submit(title, script)
        last = table_script(title, whole, given, site, array, image)
        print(f"{script}\n{last.rstrip()}" if dry_run else queue.submit(f"{title}-table", last))
        return

    if not table:
        run_here(whole, jobs, count)
    results = Results.of(whole, jobs)
    publish(whole, jobs, results)
    facts = {"metric": results.metric, "rows": results.rows}
    print(json.dumps(facts, indent=1) if as_json else results.table())
    if results.rows[0]["value"] is not None:
        log.info("The table and its plot are in %s", whole.root)
    elif not table:
        raise UnhealthyRunError("No trial has finished.")
