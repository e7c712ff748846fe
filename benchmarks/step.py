"""Our whole training step under DeepSpeed, beside timm in a bare loop with fused AdamW.

Both train the ViT of the ImageNet-21k recipes as they ship, with dropout and the pre-logits layer.
They take the same uint8 batch through normalisation, the model, the sigmoid loss and AdamW.
On a CPU they take turns, in fp32 and at one batch size. On a GPU each has the card to itself, in
bf16 and at the largest batch that fits, and timm has autocast and torch.compile. There, `mfu`
counts the same FLOPs for both. `--set` changes the model on both sides.
"""

import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import harness
import torch

from pretrain.pretraining import architecture
from vitscale.config.recipes import load_recipe
from vitscale.config.schema import Recipe
from vitscale.data.loader import Batch, Normalise
from vitscale.data.manifest import Dataset, Manifest
from vitscale.data.preprocessing import Preprocessing
from vitscale.distributed.devices import peak_flops, peak_memory, pick_device
from vitscale.distributed.group import Group
from vitscale.distributed.world import World
from vitscale.models.vit import ViT
from vitscale.storage.locations import Location
from vitscale.training.engine.importing import import_deepspeed
from vitscale.training.engine.zero import ZeroEngine
from vitscale.training.job import Job
from vitscale.weights.description import ModelInfo

PEER = "timm"
VARIANTS = {  # On a GPU, the recipe's blocks are compiled.
    "as shipped": [],
    "eager": ["train.compile=false"],
    "fp8": ["train.fp8=true"],
    "ZeRO-3": ["train.zero_stage=3", "train.compile=true"],
    "cuDNN attention": ["train.attention=cudnn"],
    "flash attention": ["train.attention=flash"],
}
Step = Callable[[torch.Tensor, torch.Tensor], object]


def our_step(recipe: Recipe, classes: int, device: torch.device) -> Step:
    shape, pixels = architecture(recipe, classes), Preprocessing()
    info = ModelInfo(architecture=shape, preprocessing=pixels, loss="sigmoid", classes=[])
    nothing = Dataset(Location.of("."), Manifest(classes=[], dropped_classes=[], splits={}))
    group = Group(World(), device, timeout_seconds=600)
    with device:
        model = ViT(shape, head_bias=-10)
    job = Job("pretrain", recipe, nothing, info, ranks=1)
    engine, normalise = ZeroEngine(model, job.objective, job, group), Normalise(pixels, device)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        weights = torch.ones(labels.shape, device=device)
        batch = Batch(range(len(images)), normalise(images), labels, weights, {})
        with engine.training():
            engine.backward(job.objective.loss(engine, batch))
            result = engine.step(lr=1e-4, rate_factors={}, weight_decay=None, rank_flags={})
        if not result.applied:
            raise RuntimeError("a step was skipped, so its time would mean nothing")

    return step


def timm_step(recipe: Recipe, classes: int, device: torch.device) -> Step:
    import timm.loss
    import timm.optim

    shape, on_gpu = architecture(recipe, classes), device.type == "cuda"
    size = {"embed_dim": shape.width, "depth": shape.depth, "num_heads": shape.heads}
    dropout = {"pos_drop_rate": shape.dropout, "proj_drop_rate": shape.dropout}
    options = {"num_classes": classes, "act_layer": shape.activation, **size, **dropout}
    options["init_values"] = shape.layer_scale
    with device:
        model = timm.models.VisionTransformer(shape.resolution, shape.patch, **options)
        if shape.pre_logits:
            hidden = torch.nn.Linear(shape.width, shape.width)
            model.head = torch.nn.Sequential(hidden, torch.nn.Tanh(), model.head)
    for number, block in enumerate(model.blocks):
        if rate := shape.drop_path_of(number):
            block.drop_path1 = block.drop_path2 = timm.layers.DropPath(rate)
    assert sum(tensor.numel() for tensor in model.parameters()) == shape.parameters
    torch.backends.cudnn.benchmark = True
    groups = timm.optim.param_groups_weight_decay(model, 0.03, model.no_weight_decay())
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    criterion = timm.loss.BinaryCrossEntropy(smoothing=0, sum_classes=True)
    forward = torch.compile(model, dynamic=False) if on_gpu else model

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = criterion(forward(images.permute(0, 3, 1, 2) / 127.5 - 1), labels[:, 0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class Contender:
    """Lives in a process of its own, so that its peak memory is its own."""

    def __init__(self, model: str, variant: str, batch: int | None, settings: list[str]) -> None:
        self.device = pick_device(World())  # On a CPU, this tunes the allocator for both sides.
        self.on_gpu = self.device.type == "cuda"
        self.classes = 21_841 if self.on_gpu else 1000
        one_pass = [f"model.name={model}", "train.batch_size=1"]  # No accumulation.
        one_pass.append("train.label_smoothing=0")
        recipe = load_recipe("b16_i21k", [*one_pass, *VARIANTS.get(variant, []), *settings])
        self.shape = architecture(recipe, self.classes)
        self.step = (timm_step if variant == PEER else our_step)(recipe, self.classes, self.device)
        self.batch = batch or (self._largest_batch() if self.on_gpu else 32)
        self._run(self.batch, steps=2 if self.on_gpu else 1)

    def measure(self) -> dict[str, float]:
        steps = 4 if self.on_gpu else 1
        rate = steps * self.batch / self._run(self.batch, steps)
        found = {"rate": rate, "batch": self.batch, "memory_gb": peak_memory(self.device) / 1e9}
        if self.on_gpu:  # A CPU has no stated peak.
            peak = peak_flops(self.device, torch.bfloat16)
            found["mfu"] = rate * self.shape.training_flops / peak
        return found

    def _run(self, count: int, steps: int) -> float:
        with self.device:
            images = torch.randint(256, (count, *self.shape.resolution, 3), dtype=torch.uint8)
            labels = torch.randint(self.classes, (count, 1))
        if self.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        for _ in range(steps):
            self.step(images, labels)
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def _largest_batch(self) -> int:
        """From two eager steps' memory, since each compiled size would cost up to a minute."""
        peaks = []
        with torch.compiler.set_stance("force_eager"):
            for count in (32, 48):
                self._run(count, steps=2)
                peaks.append(peak_memory(self.device))
        room = 0.88 * torch.cuda.get_device_properties(self.device).total_memory - peaks[0]
        return min(512, 32 + 32 * int(room / max(1, 2 * (peaks[1] - peaks[0]))))


_contender: Contender


def _build(*arguments: Any) -> None:
    global _contender
    _contender = Contender(*arguments)


def _measure() -> dict[str, float]:
    return _contender.measure()


def _import_libraries() -> None:
    import timm  # noqa: F401

    import_deepspeed()


def new_process() -> ProcessPoolExecutor:
    """It starts on its imports at once."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(_import_libraries)
    return process


def in_turns(cases: list[tuple[str, str]], options: Any) -> dict[tuple[str, str], Any]:
    found = {}
    for model in options.models:
        with ExitStack() as stack:
            processes = {c: stack.enter_context(new_process()) for c in cases if c[0] == model}
            for case, process in processes.items():
                process.submit(_build, *case, options.batch, options.set).result()
            for _ in range(options.rounds):
                for case, process in processes.items():
                    found.setdefault(case, []).append(process.submit(_measure).result())
    return found


def one_at_a_time(cases: list[tuple[str, str]], options: Any) -> dict[tuple[str, str], Any]:
    found, following, deadline = {}, new_process(), time.monotonic() + options.seconds
    for case in cases:
        if time.monotonic() > deadline:
            print(f"{', '.join(case)}: left out, as --seconds has passed", file=sys.stderr)
            continue
        with following as process:
            following = new_process()
            try:
                building = process.submit(_build, *case, options.batch, options.set)
                building.result(deadline - time.monotonic())
                found[case] = [process.submit(_measure).result() for _ in range(options.rounds)]
                print(f"{', '.join(case)}: {found[case][-1]}", file=sys.stderr)
            except Exception as error:  # One variant's failure should not cost the others.
                print(f"{', '.join(case)}: failed: {error!r:.500}", file=sys.stderr)
                for child in process._processes.values():
                    child.kill()
    following.shutdown()
    return found


def rows_of(found: dict[tuple[str, str], Any]) -> list[harness.Row]:
    middle = {
        case: {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
        for case, rounds in found.items()
    }
    rows = []
    for (model, variant), ours in sorted(middle.items(), key=lambda item: item[0][0]):
        if variant != PEER:
            peer = middle.get((model, PEER), dict.fromkeys(ours, math.nan))
            row = harness.rate_row(f"{model}, {variant}, images/s", ours["rate"], peer["rate"])
            extras = [key for key in ours if key != "rate"]
            rows.append(row | {k: ours[k] for k in extras} | {f"peer_{k}": peer[k] for k in extras})
    return rows


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    parser = harness.parser(__doc__, reads_images=False)
    parser.add_argument(
        "--models", nargs="+", default=["L/16", "H/14"] if on_gpu else ["S/16", "B/16"]
    )
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS][: 4 if on_gpu else 1]
    )
    parser.add_argument("--batch", type=int, help="by default 32 on a CPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--alone", action="store_true", default=on_gpu, help="as on a GPU")
    parser.add_argument("--seconds", type=float, default=450, help="when alone, the time limit")
    options = parser.parse_args()
    # The most telling comparisons come first, in case the time runs out.
    first, *others = options.variants
    cases = [(model, variant) for model in options.models for variant in (PEER, first)]
    cases += [(model, variant) for variant in others for model in options.models]
    found = (one_at_a_time if options.alone else in_turns)(cases, options)
    if rows := rows_of(found):
        harness.show(rows, options.json)
    if missing := [" ".join(case) for case in cases if case not in found]:
        sys.exit(f"Not measured: {'; '.join(missing)}")
