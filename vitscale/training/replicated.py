"""State that ZeRO does not partition: the model's buffers, and what an objective declares."""

import torch
from torch import Tensor, nn

from vitscale.errors import UserError
from vitscale.training.objective import Objective

BUFFERS, OBJECTIVE_STATE = "buffers", "objective"  # Their kinds in a checkpoint.


def model_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The model's persistent buffers."""
    if not (buffers := dict(model.named_buffers())):
        return {}
    persistent = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in buffers.items() if name in persistent}


def objective_state(objective: Objective) -> dict[str, Tensor]:
    """The objective's saved tensors, by name.

    They are looked up anew each time, since an attribute may have been assigned another tensor.
    """
    found: dict[str, Tensor] = {}
    for name in objective.saved:
        value = _declared(objective, name)
        if isinstance(value, nn.Module):
            found |= value.state_dict(prefix=f"state.{name}.")
        else:
            found[f"state.{name}"] = value.detach()
    return found


def move_state(objective: Objective, device: torch.device) -> None:
    for name in (*objective.saved, *objective.constant):
        setattr(objective, name, _declared(objective, name).to(device))


def forms(tensors: dict[str, Tensor]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def check_forms(tensors: dict[str, Tensor], before: dict[str, tuple]) -> None:
    """Refuses a changed shape or dtype, since a resume copies into tensors as they first were."""
    now = forms(tensors)
    for name in sorted(now.keys() | before.keys()):
        if now.get(name) != before.get(name):
            raise UserError(
                f"{name} began with the shape and type {before.get(name)}, and now has "
                f"{now.get(name)}. Saved state must keep both: create it in its final form."
            )


def _declared(objective: Objective, name: str) -> Tensor | nn.Module:
    value = getattr(objective, name, None)
    if not isinstance(value, Tensor | nn.Module):
        raise UserError(
            f"{type(objective).__name__} declares `{name}`, which must be a tensor or a module "
            f"once build_model has run, but is {type(value).__name__}."
        )
    return value
