"""Runs the functions that are marked `compiled` through torch.compile."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch._functorch.config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.utils.checkpoint import CheckpointPolicy

from vitscale.console import log
from vitscale.errors import UserError
from vitscale.models.block import Block
from vitscale.models.resnet import Unit

# Of one function. A block has one for each phase, size of crop and number of images that keep it.
_MOST_GRAPHS = 128


class Compiler:
    """Compiles each marked function by itself, so that all blocks share one graph.

    If compiling fails, it raises an error with `insist`, and otherwise runs everything eagerly.
    `only_blocks` is for ZeRO-3, whose hooks gather other modules' weights inside the functions.
    """

    def __init__(self, enabled: bool, insist: bool = False, only_blocks: bool = False) -> None:
        self.enabled, self._insist, self._only_blocks = enabled, insist, only_blocks
        self._compile = lru_cache(256)(partial(torch.compile, dynamic=False, options=_OPTIONS))
        if enabled:
            torch._dynamo.config.recompile_limit = _MOST_GRAPHS
            torch._dynamo.config.accumulated_recompile_limit = _MOST_GRAPHS
            torch._dynamo.config.skip_nnmodule_hook_guards = False  # Or a block's hook may not run.
            # So that a backward graph which cannot be compiled fails while eager is an option.
            torch._functorch.config.force_non_lazy_backward_lowering = True
            # Or recomputed dropout would draw from a generator of its own, not the seeded one.
            torch._functorch.config.graphsafe_rng_functionalization = False

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_left_out = self._only_blocks and not (args and isinstance(args[0], Block | Unit))
        if is_left_out or not self.enabled:
            return function(*args, **kwargs)
        failure: Exception
        try:
            compiled = self._compile(function)
        except RuntimeError as error:  # On a Python that it does not support.
            failure = error
        else:
            try:
                return compiled(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                failure = error
        with torch.compiler.set_stance("force_eager"):
            result = function(*args, **kwargs)  # A mistake of its own is raised here.
        self._give_up(failure)
        return result

    def _give_up(self, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0][:300]
        if self._insist:
            raise UserError(
                f"torch.compile does not work here: {cause}\n"
                "Install a C++ compiler and Python's headers, or set train.compile=false."
            ) from None
        log.warning("torch.compile does not work here, so the step runs eagerly: %s", cause)
        self.enabled = False


class _SaveNormInputs(CustomGraphPass):
    """Has the forward pass save each norm's input, unless activation checkpointing has a say.

    Otherwise the backward pass adds the residual stream up again, and writes it out in fp32.
    """

    def __call__(self, graph: torch.fx.Graph) -> None:
        for norm in graph.find_nodes(op="call_function", target=torch.ops.aten.var_mean.correction):
            z = norm.args[0]
            if z.target is torch.ops.prims.convert_element_type.default:
                z = z.args[0]
            z.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


_OPTIONS: dict[str, Any] = {"joint_custom_post_pass": _SaveNormInputs()}
