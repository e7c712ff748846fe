"""The `knn` and `linear` commands: how well frozen features classify a labelled dataset."""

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
    load_inference,
    say,
    start_ranks,
)
from vitscale.console import counted

if TYPE_CHECKING:
    from vitscale.evaluation.evaluators.probe import Probe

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
    from vitscale.data.manifest import Dataset
    from vitscale.evaluation.evaluators.knn import KNN

    ks = counts(k, "--k")
    probe = KNN(Dataset.open(dataset), split, ks[0], train_images)
    ks = list(dict.fromkeys(min(each, probe.train_images) for each in ks))
    start_ranks(context, devices)
    check_unseen(weights, probe.dataset, probe.split, keep_copies)

    from vitscale.evaluation.metrics.intervals import shown

    inference = load_inference(weights, resolution, crop, squash, batch_size, workers, precision)
    scores, count = probe.by_k(inference, ks)
    lines = [f"k-NN top-1 on {_scope(probe, count)}, with 95% intervals:"]
    lines += [f"  k = {each:<4} {shown(*score)}" for each, score in scores.items()]
    facts = {
        "top1": scores[ks[0]].value,
        "interval": scores[ks[0]].interval,
        "k": ks[0],
        "by_k": {each: score.value for each, score in scores.items()},
        "intervals_by_k": {each: score.interval for each, score in scores.items()},
    }
    say(facts | {"split": probe.split, "count": count}, lines, as_json)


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
    from vitscale.data.manifest import Dataset
    from vitscale.evaluation.evaluators.linear import Linear

    probe = Linear(Dataset.open(dataset), split, train_images)
    start_ranks(context, devices)
    check_unseen(weights, probe.dataset, probe.split, keep_copies)

    from vitscale.evaluation.metrics.intervals import shown

    inference = load_inference(weights, resolution, crop, squash, batch_size, workers, precision)
    found = probe.evaluate(inference)
    top1, penalty, count = found["top1"], found["penalty"], found["count"]
    line = f"top-1 {shown(*top1)} on {_scope(probe, count)} (penalty {penalty:g})"
    facts = {"top1": top1.value, "interval": top1.interval, "penalty": penalty}
    say(facts | {"split": probe.split, "count": count}, [line], as_json)


def _scope(probe: "Probe", count: int) -> str:
    images = f"{counted(count, 'image')} of {probe.split}"
    return images if count == probe.images else f"the {images} that have exactly one label"
