"""knn and linear: how well frozen features classify a labelled dataset."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from vitscale.cli.flags import (
    DatasetArgument,
    DevicesOption,
    JsonOption,
    ResolutionOption,
    SplitOption,
    WeightsArgument,
)
from vitscale.cli.scoring import (
    BatchSize,
    Crop,
    KeepCopies,
    Precision,
    Squash,
    Workers,
    check_unseen,
    counts,
    framed,
    say,
    start_ranks,
)
from vitscale.console import counted

if TYPE_CHECKING:
    from vitscale.evaluation.inference import Inference
    from vitscale.evaluation.splits import LabelledSplits

TrainImages = Annotated[
    int | None, Option(metavar="N", min=1, help="Use only this many of the training images.")
]


def knn(
    context: typer.Context,
    weights: WeightsArgument,
    dataset: DatasetArgument,
    k: Annotated[
        str, Option(metavar="N,N", help="Let this many neighbours vote. The first is the result.")
    ] = "20,10,100,200",
    train_images: TrainImages = None,
    split: SplitOption = None,
    resolution: ResolutionOption = None,
    crop: Crop = None,
    squash: Squash = False,
    batch_size: BatchSize = 128,
    precision: Precision = "fp32",
    workers: Workers = None,
    devices: DevicesOption = None,
    as_json: JsonOption = False,
    keep_copies: KeepCopies = False,
) -> None:
    """Measure k-nearest-neighbour accuracy on frozen features.

    As in DINO, each held-out image takes the vote of the training images whose features are
    nearest by cosine. The weights need no head.

    \b
    Example:
      vitscale knn runs/tiny_dino /data/cifar
    """
    ks = counts(k, "--k")
    task = _task(dataset, split, train_images)
    ks = list(dict.fromkeys(min(each, task.train_images) for each in ks))
    start_ranks(context, devices)
    check_unseen(weights, task.dataset, task.split, keep_copies)

    from vitscale.evaluation.metrics.intervals import of_accuracy, shown
    from vitscale.evaluation.probes.knn import score_knn

    inference = _inference(weights, resolution, crop, squash, batch_size, workers, precision)
    top1, count = score_knn(inference, task, ks)
    ends = {each: of_accuracy(value, count) for each, value in top1.items()}
    lines = [f"k-NN top-1 on {_scope(task, count)}, with 95% intervals:"]
    lines += [f"  k = {each:<4} {shown(value, ends[each])}" for each, value in top1.items()]
    facts = {"top1": top1[ks[0]], "interval": ends[ks[0]], "k": ks[0], "by_k": top1}
    say(facts | {"intervals_by_k": ends, "split": task.split, "count": count}, lines, as_json)


def linear(
    context: typer.Context,
    weights: WeightsArgument,
    dataset: DatasetArgument,
    train_images: TrainImages = None,
    split: SplitOption = None,
    resolution: ResolutionOption = None,
    crop: Crop = None,
    squash: Squash = False,
    batch_size: BatchSize = 128,
    precision: Precision = "fp32",
    workers: Workers = None,
    devices: DevicesOption = None,
    as_json: JsonOption = False,
    keep_copies: KeepCopies = False,
) -> None:
    """Measure the accuracy of a linear probe on all the training images.

    The probe is a logistic regression on frozen features. A tenth of the training images choose
    its penalty, and it is scored on the held-out split.

    \b
    Example:
      vitscale linear runs/tiny_dino /data/cifar
    """
    task = _task(dataset, split, train_images)
    start_ranks(context, devices)
    check_unseen(weights, task.dataset, task.split, keep_copies)

    from vitscale.evaluation.metrics.intervals import of_accuracy, shown
    from vitscale.evaluation.probes.linear import score_linear

    inference = _inference(weights, resolution, crop, squash, batch_size, workers, precision)
    top1, penalty, count = score_linear(inference, task)
    ends = of_accuracy(top1, count)
    line = f"top-1 {shown(top1, ends)} on {_scope(task, count)} (penalty {penalty:g})"
    facts = {"top1": top1, "interval": ends, "penalty": penalty}
    say(facts | {"split": task.split, "count": count}, [line], as_json)


def _scope(task: "LabelledSplits", count: int) -> str:
    images = f"{counted(count, 'image')} of {task.split}"
    return images if count == task.images else f"the {images} that have exactly one label"


def _task(dataset: str, split: str | None, train_images: int | None) -> "LabelledSplits":
    from vitscale.data.manifest import Dataset
    from vitscale.evaluation.splits import LabelledSplits

    return LabelledSplits.of(Dataset.open(dataset), split, train_images, None)


def _inference(
    weights: str,
    resolution: str | None,
    crop: float | None,
    squash: bool,
    batch_size: int,
    workers: int | None,
    precision: str,
) -> "Inference":
    from vitscale.evaluation.inference import Inference
    from vitscale.runs.loading import load_model

    model, info = load_model(weights, resolution)
    return Inference.on_devices(model, framed(info, crop, squash), batch_size, workers, precision)
