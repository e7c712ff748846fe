"""The `bench` command."""

from typing import Annotated

import typer
from typer import Option

from vitscale.cli.flags import DevicesOption, JsonOption, RecipeArgument
from vitscale.cli.training import split_recipe


def bench(
    context: typer.Context,
    words: RecipeArgument = None,
    devices: DevicesOption = None,
    seconds: Annotated[
        float, Option(min=0.1, max=3600, help="Measure for this many seconds, after a warm-up.")
    ] = 30,
    tune: Annotated[
        bool,
        Option(
            "--tune",
            help="Also try other performance settings, and print the fastest as recipe overrides.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Measure the speed of training, including data loading.

    It reads images from data.root, or generates JPEGs if that is not set. It saves nothing. Start
    it in the same way as you would start the training job.

    \b
    Example:
      vitscale bench l16_i21k data.root=/data/in21k --tune
    """
    from contextlib import closing

    from launch.local import local_ranks, run_ranks
    from vitscale.config.recipes import load_recipe
    from vitscale.distributed.signals import StopRequest
    from vitscale.distributed.world import World

    name, overrides = split_recipe("pretrain", words or [])
    load_recipe(name, overrides)  # A mistake is reported once, and at once.
    if (count := local_ranks(devices)) > 1:
        raise typer.Exit(run_ranks(context.obj, count))
    with closing(StopRequest()) as stop:
        from vitscale.tools.bench.run import bench

        report = bench(name, overrides, seconds, tune, stop)
    if World.from_environment().is_leader:
        print(report.model_dump_json(indent=1) if as_json else report.text())
