"""Stand-ins for cuDNN, Triton's launcher and NCCL, in a process that has h100.cpp preloaded."""

import ctypes
import io
import os
import sys
import warnings
from contextlib import redirect_stderr
from functools import partial

import torch
import torch.distributed as dist
import triton
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

CUDA = torch.device("cuda", 0)
runtime = ctypes.CDLL(None)
launch_listeners = []  # Each is called with a generated kernel, and the line that launches it.

_CUDNN = (
    "cudnn_convolution",
    "convolution_backward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
)
_overrides = torch.library.Library("aten", "IMPL")
_fakes = FakeTensorMode()


def install():
    for name in _CUDNN:
        _overrides.impl(name, partial(_allocate_outputs, name), "CUDA", allow_override=True)
    triton.runtime.driver.set_active(_Sm90())
    CachingAutotuner.precompile = lambda *_, **__: None
    CachingAutotuner.run = _launch_generated
    triton.JITFunction.run = _launch
    # The first two would time products on the device, and read values from it.
    config.shape_padding = config.joint_graph_constant_folding = False
    config.use_static_cuda_launcher = False  # It would keep no machine code to look at.
    config.benchmark_kernel = True  # Each kernel then carries Inductor's count of its bytes.
    GraphLowering.compile_to_module = _quietly(GraphLowering.compile_to_module)


def join_ranks(ranks):
    """As rank 0 of a fake process group. Like NCCL's, it has no backend for CPU tensors."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    os.environ.update(LOCAL_WORLD_SIZE=str(min(ranks, 8)))
    dist.init_process_group("cuda:fake", store=FakeStore(), rank=0, world_size=ranks)
    warnings.filterwarnings("ignore", "barrier")  # It asks for a device that only NCCL can bind.
    new_group = dist.new_group

    def new_fake_group(*arguments, backend=None, **options):
        backend = "cpu:fake" if backend == "gloo" else backend
        return new_group(*arguments, backend=backend, **options)

    dist.new_group = new_fake_group


def cubin(kernel):
    """The machine code of a generated kernel's first configuration, and its architecture."""
    compiled = kernel._precompile_config(kernel.configs[0]).kernel
    return compiled.asm["cubin"], compiled.metadata.target.arch


def _allocate_outputs(name, *arguments, **options):
    """Their shapes and strides are those that the operation gives for fake tensors."""
    tensors = list(filter(torch.is_tensor, tree_leaves((arguments, options))))
    _check_devices(name, tensors)
    if tensors[0].dtype != tensors[1].dtype:
        raise RuntimeError(f"{name} got both {tensors[0].dtype} and {tensors[1].dtype}.")
    if name == "cudnn_convolution":  # It has no meta kernel.
        images, weight, padding, stride, dilation, groups, *_ = arguments
        name = "convolution"
        arguments = images, weight, None, stride, padding, dilation, False, [0, 0], groups
    runtime.mock_launch()
    with _disable_current_modes():
        with _fakes:
            arguments, options = tree_map_only(torch.Tensor, _like, (arguments, options))
            outputs = getattr(torch.ops.aten, name)(*arguments, **options)
        return tree_map_only(torch.Tensor, _like, outputs)


def _like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)


def _check_devices(name, tensors):
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"{name} runs on cuda:0, and got a tensor on the cpu.")


def _launch(kernel, *arguments, **_):
    _check_devices(kernel.fn.__name__, filter(torch.is_tensor, arguments))
    runtime.mock_launch()


def _launch_generated(kernel, *arguments, **_):
    _launch(kernel, *arguments)
    caller = sys._getframe(1)
    for listener in launch_listeners:
        listener(kernel, f"{caller.f_code.co_filename}:{caller.f_lineno}")


def _quietly(function):
    """With `benchmark_kernel`, Inductor prints the path of every module."""

    def quiet(*arguments, **options):
        with redirect_stderr(io.StringIO()):
            return function(*arguments, **options)

    return quiet


class _Sm90(CudaDriver):
    def __init__(self):
        """The real one links a module against the driver."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0
