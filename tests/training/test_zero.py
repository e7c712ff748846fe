"""Every ZeRO layout computes what plain PyTorch does. DeepSpeed upgrades must pass this."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from finetune.finetuning import head_bias
from tests.support.gradients import GRADIENT_STEP, RECORDED, Learning, assert_learns_alike
from tests.support.runs import column, metrics, on_ranks, plan, small, stored, train
from vitscale.models.vit import ViT
from vitscale.training.engine.importing import import_deepspeed
from vitscale.training.loader.batches import training_batches
from vitscale.training.optim.schedule import learning_rate

RECIPES = {
    # Clipping is active. Adam would hide a wrongly scaled gradient, which SGD shows.
    "adamw": ["train.loss=sigmoid", "train.clip=0.5", "train.weight_decay=0.3", "train.eps=1e-6"],
    "sgd": ["train.optimizer=sgd", "train.clip=0", "train.lr=0.05", "augment.mixup=0.5"],
}
LAYOUTS = list(itertools.product(RECIPES, (1, 2, 3), (24, 3), ("fp32", "bf16")))


def arguments(dataset, root, recipe, stage=1, micro=24, precision="fp32", *more):
    return small(
        dataset,
        root / "-".join(map(str, (recipe, stage, micro, precision, *more))),
        *RECIPES[recipe],
        *RECORDED,
        *(f"train.zero_stage={stage}", f"train.micro_batch_size={micro}"),
        *(f"train.precision={precision}", *more),
    )


@functools.cache
def plain_pytorch(dataset, recipe):
    job = plan(arguments(dataset, dataset / "unused", recipe))
    settings = job.recipe.train
    torch.manual_seed(job.recipe.seed)
    model = ViT(job.model.architecture, head_bias(job))
    kernels = [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    rest = [p for p in model.parameters() if all(p is not kernel for kernel in kernels)]
    groups = [{"params": kernels, "weight_decay": settings.weight_decay}, {"params": rest}]
    if recipe == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(
            groups, betas=settings.betas, eps=settings.eps, weight_decay=0
        )
    losses, norms = [], []
    for step, batch in enumerate(training_batches(job, 0, 0, 0, torch.device("cpu")), 1):
        logits = model(batch.images)
        targets = torch.zeros_like(logits).scatter_add(1, batch.labels, batch.weights)
        if settings.loss == "sigmoid":
            loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / 24
        else:
            loss = F.cross_entropy(logits, targets)
        optimizer.zero_grad()
        loss.backward()
        norms.append(
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip or 1e9).item()
        )
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, job.steps, job.warmup_steps, settings)
        optimizer.step()
        losses.append(loss.item())
        if step == GRADIENT_STEP:
            moment = "momentum_buffer" if recipe == "sgd" else "exp_avg"
            moments = {n: optimizer.state[p][moment].clone() for n, p in model.named_parameters()}
            earlier = copy.deepcopy(model.state_dict())
    assert losses[-1] < 0.8 * losses[0]  # It learns, so a wrong gradient would show.
    weights = {("model", name): value for name, value in model.state_dict().items()}
    updates = {name: value - earlier[name] for (_, name), value in weights.items()}
    return losses, norms, weights, Learning(moments, updates)


def check(dataset, words, recipe, precision):
    run = plan(words).run.root
    losses, norms, weights, learning = plain_pytorch(dataset, recipe)
    if precision == "fp32":
        assert column(run) == pytest.approx(losses, abs=1e-5, rel=0)
        assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
        assert_learns_alike(run, learning, gradients=1e-4, updates=1e-3)
        if recipe == "sgd":
            torch.testing.assert_close(stored(run / "final"), weights, atol=1e-5, rtol=0)
    else:
        assert column(run) == pytest.approx(losses, rel=0.02)
        assert_learns_alike(run, learning)
        assert column(run) != pytest.approx(losses, abs=1e-6, rel=0)
    assert metrics(run)[-1]["val_count"] == 37


@pytest.mark.parametrize(("recipe", "stage", "micro", "precision"), LAYOUTS)
@pytest.mark.slow
def test_one_rank(dataset, tmp_path, recipe, stage, micro, precision):
    words = arguments(dataset, tmp_path, recipe, stage, micro, precision)
    train(words)
    check(dataset, words, recipe, precision)


RECOMPUTED = [
    ("sgd", 3, 3, "fp32", f"train.activation_checkpointing={mode}")
    for mode in ("true", "selective")
]


# Any setting that engine/lean.py does not obey leaves the reduction and the update to DeepSpeed.
UNAIDED = [
    (recipe, stage, 3, precision, "deepspeed.zero_optimization.reduce_scatter=true")
    for recipe, precision in (("sgd", "fp32"), ("adamw", "bf16"))
    for stage in (1, 2)
]
HALF_TRAFFIC = [("sgd", stage, 3, "bf16", "train.gradient_dtype=bf16") for stage in (1, 2, 3)]
SMALL_BUCKETS = [
    ("sgd", stage, micro, "fp32", "deepspeed.zero_optimization.reduce_bucket_size=3000")
    for stage, micro in (("auto", 24), (1, 3), (2, 3))
]
ON_TWO_RANKS = [*LAYOUTS, *RECOMPUTED, *UNAIDED, *HALF_TRAFFIC, *SMALL_BUCKETS]


@pytest.fixture(scope="module")
def two_ranks(dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("two-ranks")
    on_ranks(2, [arguments(dataset, root, *layout) for layout in ON_TWO_RANKS], root)
    return root


@pytest.mark.parametrize("layout", ON_TWO_RANKS, ids=str)
@pytest.mark.slow
def test_two_ranks(dataset, two_ranks, layout):
    check(dataset, arguments(dataset, two_ranks, *layout), layout[0], layout[3])


@pytest.mark.parametrize("layout", HALF_TRAFFIC, ids=str)
@pytest.mark.slow
def test_bf16_traffic_rounds_the_gradients(dataset, two_ranks, layout):
    runs = [plan(arguments(dataset, two_ranks, *each)).run.root for each in (layout, layout[:4])]
    rounded, exact = (column(run, "grad_norm")[0] for run in runs)
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("stage", "recompute", "precision"),
    [(1, "selective", "fp32"), (3, "false", "fp32"), (2, "false", "bf16")],
)
@pytest.mark.slow
def test_compiled(dataset, tmp_path, stage, recompute, precision):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    words = arguments(dataset, tmp_path, "sgd", stage, 24, precision, "train.compile=true")
    train([*words, f"train.activation_checkpointing={recompute}"])
    check(dataset, words, "sgd", precision)
    # One for the last block, one for the others, and except under ZeRO-3 one for the loss.
    assert counters["stats"]["unique_graphs"] == (2 if stage == 3 else 3)
    assert not counters["graph_break"]


@pytest.fixture
def emulated_fp16(monkeypatch):
    """DeepSpeed refuses fp16 on most CPUs for its speed, but torch computes it correctly."""
    monkeypatch.setattr(import_deepspeed().get_accelerator(), "is_fp16_supported", lambda: True)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.slow
def test_fp16(dataset, tmp_path, emulated_fp16, stage):
    scale = "deepspeed.fp16.initial_scale_power=8"
    words = arguments(dataset, tmp_path, "sgd", stage, 3, "fp16", scale)
    train(words)
    check(dataset, words, "sgd", "fp16")


def test_fp16_skips_steps_until_the_loss_scale_fits(dataset, tmp_path, emulated_fp16):
    scale = "deepspeed.fp16.initial_scale_power=20"
    run = train(
        arguments(dataset, tmp_path, "sgd", 1, 24, "fp16", scale, "train.steps=20")
    ).run.root
    assert column(run, "grad_norm")[0] is None
    assert 3 <= column(run, "skipped_steps")[-1] <= 10
    assert column(run)[-1] < 0.8 * column(run)[0]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.slow
def test_bf16_starts_from_unrounded_master_weights(dataset, tmp_path, stage):
    finals = []
    for precision in ("fp32", "bf16"):
        still = ("train.steps=1", "train.lr=1e-30")
        job = train(arguments(dataset, tmp_path, "sgd", stage, 24, precision, *still))
        finals.append(stored(job.run.final))
    torch.testing.assert_close(*finals, rtol=0, atol=1e-20)
