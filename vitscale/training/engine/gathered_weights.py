"""Gives an objective the model's weights between steps, alike under every ZeRO stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import Tensor

from vitscale.errors import UserError, first_few
from vitscale.training.engine.importing import import_deepspeed
from vitscale.training.engine.protocol import NamedWeights
from vitscale.weights.description import OBJECTIVE

if TYPE_CHECKING:
    from vitscale.training.engine.zero import ZeroEngine


@contextmanager
def gathered_weights(engine: "ZeroEngine") -> Iterator[NamedWeights]:
    """Gives `AppliedStep.weights`. Only frozen parameters under `model.objective` may be changed.

    Any other change would miss ZeRO's master weights, or under ZeRO-3 be made to a copy.
    """
    parameters = dict[str, Tensor](engine.model.named_parameters())
    writable = {
        name: parameter
        for name, parameter in parameters.items()
        if name.startswith(OBJECTIVE) and not parameter.requires_grad
    }
    watched = [(n, each, each._version) for n, each in parameters.items() if n not in writable]

    given: dict[str, tuple[Tensor, int]] = {}  # The writable ones in fp32, and their versions.

    master_of = engine.master_weights()  # Now, since the objective may ask on one rank alone.

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, parameter in parameters.items():
            if name in writable:
                if name not in given:
                    whole = parameter.detach().float()
                    given[name] = whole, whole._version
                yield name, given[name][0]
                continue
            whole = (master_of if parameter.requires_grad else engine.whole)(parameter).float()
            # It shares the tensor's version counter, and then drops the memory.
            version_probe = whole.detach()
            version_probe.data = whole.new_empty(0)
            watched.append((name, version_probe, version_probe._version))
            yield name, whole

    with import_deepspeed().zero.GatheredParameters(list(writable.values()), modifier_rank=0):
        yield weights
        for name, (whole, version) in given.items():
            if whole._version != version:
                writable[name].detach().copy_(whole)
    if changed := {name: None for name, each, version in watched if each._version != version}:
        raise UserError(
            f"after_step changed {first_few(changed)}, which checkpoints would miss. Only `saved` "
            "attributes, buffers, and frozen parameters under model.objective may be changed. To "
            "constrain a trained weight, do so in the model's forward pass."
        )
