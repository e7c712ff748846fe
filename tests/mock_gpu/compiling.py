"""Takes a block through torch.compile for CUDA, down to machine code that is never loaded.

This works only in the process of the `on_h100` fixture.
"""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from functorch.compile import make_boxed_func
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from tests.mock_gpu.steps import CUDA, fake_tensors, imagenet21k_job, move_to_gpu
from vitscale.models.vit import Block
from vitscale.training.blocks import speed_up_blocks

# The last three would run code on the GPU: to time products, fold constants and load kernels.
INDUCTOR = {
    "force_disable_caches": True,
    "shape_padding": False,
    "joint_graph_constant_folding": False,
    "use_static_cuda_launcher": False,
}


class Sm90(CudaDriver):
    def __init__(self):
        """The real one links a module against the driver."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0


def compile_block(recipe, class_token_only, *settings):
    """Compile a forward and a backward pass. A graph break raises an error."""
    job = imagenet21k_job(recipe, ["train.compile=true", *settings])
    shape, found = job.model.architecture, SimpleNamespace(graphs=[], kernels=[])

    def compile_graph(module, inputs, **options):
        found.graphs.append({str(node.target) for node in module.graph.nodes})
        uncompiled = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        compiled = compile_fx_inner(module, inputs, **options)
        compiled.current_callable = make_boxed_func(uncompiled)  # Fake tensors have no memory.
        return compiled

    def compile_kernel(tuner, *_, **__):
        kernel = tuner._precompile_config(tuner.configs[0]).kernel
        found.kernels.append((kernel.metadata.target.arch, kernel.asm["cubin"][:4]))

    triton.runtime.driver.set_active(Sm90())
    torch.compiler.reset()
    with torch.device("meta"):
        block = Block(shape, shape.depth - 1 if class_token_only else 1)
    backend = partial(compile_fx, inner_compile=compile_graph)
    with (
        mock.patch("torch.compile", partial(torch.compile, fullgraph=True, backend=backend)),
        mock.patch.object(CachingAutotuner, "precompile", compile_kernel),
        config.patch(INDUCTOR),
    ):
        speed_up_blocks(block, job.recipe.train, CUDA)
        with fake_tensors():
            move_to_gpu(block, torch.bfloat16)
            size = (job.recipe.train.micro_batch_size, shape.tokens, shape.width)
            tokens = torch.empty(size, dtype=torch.bfloat16, device=CUDA, requires_grad=True)
            block(tokens, None, class_token_only).sum().backward()
    return found
