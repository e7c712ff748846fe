"""predict."""

import json
from typing import Annotated

from typer import Argument, Option

from launch.cli.flags import JsonOption, OutputNames, ResolutionOption, WeightsArgument
from vitscale.console import counted
from vitscale.distributed.world import World
from vitscale.errors import UserError, escaped


def predict(
    weights: WeightsArgument,
    images: Annotated[
        list[str], Argument(metavar="IMAGE...", help="The image files or URLs to classify.")
    ],
    top: Annotated[int, Option(min=1, help="Print this many classes for each image.")] = 5,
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
) -> None:
    """Classify image files.

    This prints the most likely classes of each image, with their probabilities. If a file cannot
    be read, the others are still classified, and the exit status is 2.

    \b
    Example:
      vitscale predict runs/finetune_imagenet_384 cat.jpg dog.png
    """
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
