import pytest
import torch
from torch import nn

from vitscale.models.compiling import compiled, compiling_with
from vitscale.training.engine.compiler import Compiler

pytestmark = pytest.mark.slow


@compiled
def through(layer, x):
    return layer(x)


def test_a_hook_runs_though_a_module_like_its_own_was_compiled_without_one():
    plain, hooked, seen = nn.Identity(), nn.Identity(), []
    hooked.register_forward_hook(lambda _, inputs, output: seen.append(output))
    with compiling_with(Compiler(True, insist=True)):
        for layer in (plain, hooked):
            through(layer, torch.ones(2))
    assert len(seen) == 1


def test_a_functions_own_mistake_is_not_blamed_on_the_compiler():
    compiler = Compiler(True, insist=True)
    with compiling_with(compiler), pytest.raises(RuntimeError, match="cannot be multiplied"):
        through(nn.Linear(3, 3), torch.ones(1, 2))
    assert compiler.enabled
