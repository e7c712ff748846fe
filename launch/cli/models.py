"""predict, export, log-model and report."""

import json
from typing import Annotated, Literal

from typer import Argument, Option

from launch.cli.flags import (
    JsonOption,
    OutputNames,
    ResolutionOption,
    TrackingOption,
    WeightsArgument,
)
from vitscale.console import counted, log
from vitscale.distributed.world import World
from vitscale.errors import UserError, escaped

Destination = Annotated[str, Argument(metavar="DEST", help="A new folder or URL.")]


def predict(
    weights: WeightsArgument,
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Files or URLs.")],
    top: Annotated[int, Option(min=1, help="Labels for each image.")] = 5,
    resolution: ResolutionOption = None,
    classes: OutputNames = None,
    attention: Annotated[
        str | None, Option(metavar="DIR", help="Save where the model looks in each image here.")
    ] = None,
    as_json: JsonOption = False,
    intensity: Annotated[
        str | None,
        Option(
            metavar="LOW,HIGH",
            help="Black and white in images deeper than 8 bits.",
            show_default="as in the training data",
        ),
    ] = None,
) -> None:
    """Label image files."""
    from vitscale.data.intensity import parse_intensity
    from vitscale.distributed.devices import pick_device
    from vitscale.evaluation.prediction import predict
    from vitscale.runs.loading import load_model

    model, info = load_model(weights, resolution, classes)
    if intensity:
        info.preprocessing.intensity = parse_intensity(intensity)
    results = []
    labelled = predict(model.to(pick_device(World())), info, images, top)
    if attention:
        from vitscale.analysis.overlays import with_overlays

        labelled = with_overlays(labelled, model, info, images, attention)
    for result in labelled:
        results.append(result)
        if not as_json and "predictions" in result:
            labels = (f"{p['label']} {p['probability']:.1%}" for p in result["predictions"])
            print(escaped(f"{result['image']}: {', '.join(labels)}"))
    if as_json:
        print(json.dumps(results, indent=1))
    if failed := [escaped(f"  {r['image']}: {r['error']}") for r in results if "error" in r]:
        raise UserError("\n".join([f"{counted(len(failed), 'file')} could not be read:", *failed]))


def export(
    weights: WeightsArgument,
    destination: Destination,
    format: Annotated[Literal["hf", "timm"], Option(help="hf is for transformers.")],
    resolution: ResolutionOption = None,
    classes: OutputNames = None,
    head: Annotated[bool, Option(help="Without it, a backbone to fine-tune elsewhere.")] = True,
) -> None:
    """Write a folder that transformers or timm loads."""
    from vitscale.data.intensity import intensity_text
    from vitscale.runs.loading import load_model
    from vitscale.weights.exporting import export

    model, info = load_model(weights, resolution, classes)
    export(model, info, destination, format, head)
    if info.preprocessing.intensity:
        log.warning(
            "The export cannot record the intensity range %s. Scale images that are deeper than "
            "8 bits from that range to 0,255 yourself.",
            intensity_text(info.preprocessing.intensity),
        )


def log_model(
    weights: Annotated[str, Argument(metavar="RUN", help="A finished run, or its averaged/.")],
    register: Annotated[
        str | None, Option(metavar="NAME", help="Also add it to the model registry.")
    ] = None,
    tracking_uri: TrackingOption = None,
) -> None:
    """Log a run to MLflow as a model that labels images, and print the model's URI."""
    from vitscale.evaluation.mlflow_export import log_model

    print(log_model(weights, tracking_uri, register))


def report(
    weights: WeightsArgument,
    destination: Destination,
    data: Annotated[
        str | None, Option(metavar="DATASET", help="Images for the figures of attention.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", show_default="a held-out one, or else train")
    ] = None,
    images: Annotated[int, Option(min=1, help="To average attention distance over.")] = 128,
    resolution: ResolutionOption = None,
    classes: OutputNames = None,
    tracking: Annotated[bool, Option(help="Log the page and its figures to MLflow.")] = True,
    tracking_uri: TrackingOption = None,
) -> None:
    """Draw the paper's figures for a model, and a run's curves, as one HTML page."""
    from vitscale.analysis.report import Report

    if split and not data:
        raise UserError("--split chooses among the images of --data, which is not given.")
    made = Report.of(weights, destination, data, split, resolution, classes)
    files = made.write(images)
    if tracking:
        made.track(files, tracking_uri)
    print(made.page)
