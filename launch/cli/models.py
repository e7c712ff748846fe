"""export, log-model and report."""

from typing import Annotated, Literal

from typer import Argument, Option

from launch.cli.flags import (
    MultiLabelOption,
    OutputNames,
    ResolutionOption,
    TrackingOption,
    WeightsArgument,
)
from vitscale.console import log
from vitscale.errors import UserError

Destination = Annotated[str, Argument(metavar="DEST", help="The new folder or URL to write to.")]


def export(
    weights: WeightsArgument,
    destination: Destination,
    format: Annotated[
        Literal["hf", "timm", "onnx"],
        Option(help="Write for Hugging Face transformers (hf), for timm, or for ONNX runtimes."),
    ],
    resolution: ResolutionOption = None,
    classes: OutputNames = None,
    head: Annotated[
        bool, Option(help="Include the classification head, or export only the backbone.")
    ] = True,
) -> None:
    """Export a model for transformers, timm or an ONNX runtime.

    The folder holds the weights, the class names, the preprocessing settings and a model card. It
    loads with no custom code.

    \b
    Example:
      vitscale export runs/finetune_imagenet_384 my-vit --format hf
    """
    from vitscale.data.intensity import intensity_text
    from vitscale.runs.loading import load_model
    from vitscale.weights.exporting import export

    model, info = load_model(weights, resolution, classes)
    export(model, info, destination, format, head)
    if info.preprocessing.intensity and format != "onnx":
        log.warning(
            "The export cannot record the intensity range %s. Scale images that are deeper than "
            "8 bits from that range to 0,255 yourself.",
            intensity_text(info.preprocessing.intensity),
        )


def log_model(
    weights: Annotated[
        str,
        Argument(metavar="RUN", help="The folder of a finished run, or its averaged/ subfolder."),
    ],
    register: Annotated[
        str | None,
        Option(metavar="NAME", help="Also add it to MLflow's model registry under this name."),
    ] = None,
    tracking_uri: TrackingOption = None,
) -> None:
    """Log a finished run's weights to MLflow as a model.

    This prints the model's URI. The model takes the bytes of image files, and returns their labels
    and probabilities.

    \b
    Example:
      vitscale log-model runs/finetune_imagenet_384 --register vit
    """
    from vitscale.evaluation.mlflow_export import log_model

    print(log_model(weights, tracking_uri, register))


def report(
    weights: WeightsArgument,
    destination: Destination,
    data: Annotated[
        str | None,
        Option(metavar="DATASET", help="Score the model, and draw its attention, on this dataset."),
    ] = None,
    split: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Read the images of this split.",
            show_default="the held-out split, or else train",
        ),
    ] = None,
    images: Annotated[
        int, Option(min=1, help="Average the attention distance over this many images.")
    ] = 128,
    resolution: ResolutionOption = None,
    classes: OutputNames = None,
    tracking: Annotated[bool, Option(help="Log the page and its figures to MLflow.")] = True,
    tracking_uri: TrackingOption = None,
    scored_images: Annotated[
        int,
        Option(
            metavar="N",
            min=0,
            help="Score at most N images of the split. 0 leaves out the metrics and mistakes.",
        ),
    ] = 10_000,
    multi_label: MultiLabelOption = None,
) -> None:
    """Write an HTML page of figures that analyse a model.

    The figures are those of the ViT paper: patch filters, position embeddings, attention distance
    and attention rollout. With a labelled dataset, the page also has the metrics, the confusion
    matrix, a reliability diagram and the most confident mistakes. For a run, it has the training
    curves.

    \b
    Example:
      vitscale report runs/l16_i21k report --data /data/in1k
    """
    from vitscale.analysis.report import Report

    if split and not data:
        raise UserError("--split chooses among the images of --data, which is not given.")
    made = Report.of(weights, destination, data, split, resolution, classes)
    files = made.write(images, scored_images, multi_label)
    if tracking:
        made.track(files, tracking_uri)
    print(made.page)
