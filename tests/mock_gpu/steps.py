"""Forward and backward passes on fake CUDA tensors, which have shapes and devices but no values.

These functions work only in the process of the `on_h100` fixture.
"""

import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import pretrain.pretraining
from vitscale.config.recipes import load_recipe
from vitscale.data.loader import Batch, Normalise
from vitscale.data.manifest import Dataset, Manifest
from vitscale.data.mixing import Mix
from vitscale.data.preprocessing import Preprocessing
from vitscale.storage.locations import Location
from vitscale.training.blocks import attention_backend, speed_up_blocks
from vitscale.training.cost.memory import Footprint
from vitscale.training.job import Job
from vitscale.training.outcomes import checked_outcome
from vitscale.training.phases import phases
from vitscale.training.zero.engine import DTYPES, choose_precision
from vitscale.weights.description import ModelInfo

CUDA = torch.device("cuda", 0)


def skip_device_set_up():
    fake_tensor.init_gpu_context = lambda device: None
    fake_tensor.FakeTensorMode.avoid_device_init = True
    torch.cuda.get_rng_state = lambda *_: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.set_rng_state = lambda *_: None
    torch.empty = partial(_empty_without_pinning, torch.empty)


def _empty_without_pinning(empty, *size, pin_memory=False, **options):
    """The host writes to a pinned tensor, so that one gets real memory."""
    with _disable_current_modes() if pin_memory else nullcontext():
        return empty(*size, **options)


def call_plainly(function, *arguments, **options):
    """Some of PyTorch's errors cannot be pickled, which would hide their message from the test."""
    try:
        return function(*arguments, **options)
    except Exception as error:
        raise RuntimeError(str(error)) from error


def fake_tensors():
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def imagenet21k_job(name, settings):
    """A pretraining job with that dataset's classes, and no images."""
    recipe = load_recipe(name, settings)
    model = ModelInfo(
        architecture=pretrain.pretraining.architecture(recipe, 21_841),
        preprocessing=Preprocessing(),
        loss=recipe.train.activation,
        classes=[],
    )
    empty = Dataset(Location.of("."), Manifest(classes=[], dropped_classes=[], splits={}))
    return Job("pretrain", recipe, empty, model, ranks=1)


def move_to_gpu(model, dtype):
    """As `Module.to` would, this leaves behind any tensor that is not a parameter or a buffer."""
    state = model.state_dict()
    fakes = {name: torch.empty(t.shape, dtype=dtype, device=CUDA) for name, t in state.items()}
    model.load_state_dict(fakes, assign=True)


class Trace(TorchDispatchMode):
    """Records the operations that run, and the peak size of the tensors that they make."""

    def __init__(self, existing):
        super().__init__()
        self.operations, self.attention, self.peak_bytes = set(), [], 0
        self._existing = [tensor.untyped_storage() for tensor in existing]
        self._live, self._bytes = set(map(id, self._existing)), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if set(types) - {fake_tensor.FakeTensor}:
            return NotImplemented  # An fp8 tensor then turns it into plain operations.
        result = operation(*arguments, **(options or {}))
        name = operation.overloadpacket.__name__
        self.operations.add(name)
        if name.startswith("_scaled_dot_product_") and not name.endswith("_backward"):
            self.attention.append((name.split("_")[4], arguments[0].shape[-2]))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if id(storage := tensor.untyped_storage()) not in self._live:
                self._live.add(id(storage))
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._bytes)
        return result

    def _free(self, storage, size):
        self._live.remove(storage)
        self._bytes -= size


def trace_step(recipe, *settings, images=4, left_on_cpu=None, accumulating=False):
    """The first micro-batch of a run, in eager mode. `left_on_cpu` names a parameter."""
    job = imagenet21k_job(recipe, ["train.compile=false", *settings])
    train, precision = job.recipe.train, choose_precision(job.recipe.train.precision, CUDA)
    with mock.patch("vitscale.training.session.train") as session:
        pretrain.pretraining.run(job)
    _, build_model, objective, *_ = session.call_args.args
    with torch.device("meta"):
        model = build_model()
    speed_up_blocks(model, train, CUDA)

    def forward(pixels, **options):
        return model(pixels.to(DTYPES[precision]), **options)

    with fake_tensors():
        move_to_gpu(model, DTYPES[precision])
        for name in (*objective.saved, *objective.constant):
            if torch.is_tensor(state := getattr(objective, name)):
                setattr(objective, name, torch.empty(state.shape, dtype=state.dtype, device=CUDA))
            else:
                move_to_gpu(state, torch.float32)
        if left_on_cpu:
            stray = torch.empty_like(model.get_parameter(left_on_cpu), device="cpu")
            model.load_state_dict({left_on_cpu: stray}, assign=True, strict=False)
        parameters = dict(model.named_parameters())
        for parameter in parameters.values():
            parameter.grad = torch.empty_like(parameter) if accumulating else None
        existing = [t for p in parameters.values() for t in (p, p.grad) if t is not None]
        with attention_backend(train.attention, CUDA)(), Trace(existing) as trace:
            loss = checked_outcome(objective.loss(forward, first_batch(job, images))).loss
            loss.backward()
    return SimpleNamespace(
        loss=(loss.device.type, loss.dtype, tuple(loss.shape)),
        without_gradient=[
            name for name, p in parameters.items() if p.requires_grad and p.grad is None
        ],
        operations=trace.operations,
        attention=trace.attention,  # The kernel and the number of queries of each fused call.
        peak_bytes=trace.peak_bytes,
        planned_bytes=images
        * Footprint(job.recipe, job.model.architecture, precision).activation_bytes,
    )


def first_batch(job, images):
    phase = phases(job.recipe.train, job.model.architecture, steps=100)[0]
    augment = job.recipe.augment
    pixels = torch.empty(images, *phase.resolution, 3, dtype=torch.uint8, device=CUDA)
    batch = Batch(
        positions=range(images),
        images=Normalise(job.model.preprocessing, CUDA)(pixels),
        labels=torch.zeros(images, 1, dtype=torch.long, device=CUDA),
        weights=torch.ones(images, 1, device=CUDA),
        damaged={},
    )
    sizes = [view.size(phase.resolution) for view in job.objective.extra_views()]
    batch = batch._replace(views=tuple(torch.empty(images, 3, *s, device=CUDA) for s in sizes))
    if augment.mixup or augment.cutmix:
        batch = Mix.draw(augment, 0, 0, phase.resolution).apply(batch, batch.positions)
    if phase.kept < phase.patches:
        batch = batch._replace(keep=torch.zeros(images, phase.kept, dtype=torch.long, device=CUDA))
    return batch
