"""The `predict` command."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from vitscale.cli.flags import (
    DevicesOption,
    JsonOption,
    OutputNames,
    ResolutionOption,
    WeightsArgument,
)
from vitscale.cli.scoring import BatchSize, Precision, Workers
from vitscale.console import counted, log
from vitscale.distributed.world import World
from vitscale.errors import UserError

if TYPE_CHECKING:
    from vitscale.evaluation.predict.output import Output, Record


def predict(
    weights: WeightsArgument,
    images: Annotated[
        list[str],
        Argument(
            metavar="IMAGE|FOLDER|DATASET...",
            help="The image files, folders, archives or sharded datasets, as paths or URLs.",
        ),
    ],
    top: Annotated[int, Option(min=1, help="Give this many classes for each image.")] = 5,
    resolution: ResolutionOption = None,
    classes: OutputNames = None,
    attention: Annotated[
        str | None,
        Option(metavar="DIR", help="Save each image's attention rollout in this folder."),
    ] = None,
    as_json: JsonOption = False,
    intensity: Annotated[
        str | None,
        Option(
            metavar="LOW,HIGH",
            help="Map these values to black and white in images with over 8 bits per channel.",
            show_default="as in the training data",
        ),
    ] = None,
    out: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Write the results to this .csv, .jsonl or .parquet file, which may be a URL.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace that file, even if it holds something else.")
    ] = False,
    threshold: Annotated[
        float | None,
        Option(
            metavar="P",
            help="Also list every class that has at least this probability.",
            show_default="0.5 for a model with sigmoid outputs",
        ),
    ] = None,
    split: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Read this split of a sharded dataset.",
            show_default="the held-out split, or else train",
        ),
    ] = None,
    batch_size: BatchSize = 128,
    precision: Precision = "fp32",
    workers: Workers = None,
    devices: DevicesOption = None,
    context: typer.Context = None,  # type: ignore[assignment]  # Typer refuses a union here.
) -> None:
    """Classify images, from one file to millions.

    This prints the most likely classes of each image, with their probabilities. With --out it
    writes them to a table instead, uses every GPU, and resumes if you run it again. Files that
    cannot be read are listed, the others are still classified, and the exit status is 2.

    \b
    Examples:
      vitscale predict runs/finetune_imagenet_384 cat.jpg dog.png
      vitscale predict runs/finetune_imagenet_384 s3://lab/photos --out labels.csv
    """
    from launch.local import local_ranks, run_ranks
    from vitscale.data.intensity import parse_intensity

    world, levels = World.from_environment(), parse_intensity(intensity) if intensity else None
    if threshold is not None and not 0 < threshold < 1:
        raise UserError(f"--threshold takes a probability between 0 and 1, not {threshold:g}.")
    if out is None and (overwrite or (devices or world.size) > 1):
        option = "--overwrite" if overwrite else "Predicting on several devices"
        raise UserError(f"{option} needs a file to write to. Add --out labels.csv.")
    _check_inputs(images, out, attention)
    if out is not None and context and (count := local_ranks(devices)) > 1:
        raise typer.Exit(run_ranks(context.obj, count))

    from vitscale.data.manifest import Dataset
    from vitscale.distributed.devices import pick_device
    from vitscale.evaluation.parts import group_of
    from vitscale.evaluation.predict.inputs import Inputs, is_dataset, is_folder
    from vitscale.evaluation.predict.output import Output
    from vitscale.evaluation.predict.predictor import Predictor
    from vitscale.evaluation.predict.printing import print_results, results
    from vitscale.evaluation.predict.writing import distinct, write_predictions
    from vitscale.evaluation.ranges import check_range
    from vitscale.runs.loading import load_model
    from vitscale.storage.locations import Location

    model, info = load_model(weights, resolution, classes)
    info.outputs_for([])  # Refuses a model with no head.
    info.preprocessing.intensity = levels or info.preprocessing.intensity
    for place in map(Location.of, images if info.preprocessing.intensity else ()):
        if is_folder(place) and is_dataset(place):
            check_range(Dataset.open(place), info.preprocessing.intensity)
    if threshold is None and info.loss == "sigmoid":
        threshold = 0.5
    device = pick_device(world)
    workers = world.loader_workers(device.type, workers)
    options = top, threshold, batch_size, precision, workers
    predictor = Predictor(model.to(device), info, *options, is_range_stated=bool(levels))
    if out is None:
        found = results(predictor, Inputs(images, split))
        if attention:
            from vitscale.tools.report.overlays import with_overlays

            found = with_overlays(found, model, info, images, attention)
        print_results(found, as_json)
        return

    output = Output(Location.of(out))
    group = group_of(world)
    names = group.on_leader(lambda: distinct(images))
    inputs = Inputs(names, split, [output.table, output.unreadable])
    record = write_predictions(predictor, inputs, output, overwrite, group)
    group.on_leader(lambda: _conclude(output, record, as_json))


def _check_inputs(images: list[str], out: str | None, attention: str | None) -> None:
    """Refuses bad paths and options, before any rank is started or model loaded."""
    from vitscale.data.images import IMAGE_NAME
    from vitscale.evaluation.predict.inputs import is_single_image
    from vitscale.evaluation.predict.tables import writer_for
    from vitscale.storage.locations import Location

    places = [Location.of(name) for name in images]
    if attention and (out is not None or not all(map(is_single_image, places))):
        raise UserError("--attention is for a few image files. Name each, and leave out --out.")
    if out is not None:
        writer_for(Location.of(out).name)
        for place in places:  # A mistyped folder would otherwise be one unreadable file.
            if not (IMAGE_NAME.fullmatch(place.name) or place.exists()):
                raise UserError(f"{place} does not exist.")


def _conclude(output: "Output", record: "Record", as_json: bool) -> None:
    log.info("%s has the labels of %s.", output.table, counted(record.labelled, "image"))
    if as_json:
        counts = {"labelled": record.labelled, "unreadable": record.unreadable}
        print(json.dumps({"out": str(output.table), **counts}))
    if record.unreadable:
        more = record.unreadable - len(record.first_errors)
        heading = f"{counted(record.unreadable, 'file')} could not be read:"
        ending = [f"  and {more:,} more"] if more else []
        ending.append(f"The list is in {output.unreadable}")
        ending.append("The same command tries those files again.")
        raise UserError("\n".join([heading, *record.first_errors, *ending]))
