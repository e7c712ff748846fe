"""LAMB (arXiv 1904.00962) on ZeRO's flat parameter shares.

Each tensor's Adam update is scaled to the size of its weights. A tensor may lie across the ranks'
shares, so the ranks add up their parts of both norms, in one collective. As in timm, a tensor with
no weight decay is not scaled.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

OWNER = "owner"  # State that says, for each value, which of its group's tensors it belongs to.


class Lamb(torch.optim.Optimizer):
    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})
        self.process_group: Any = None
        self._pieces: dict[Tensor, tuple[Tensor, list[int]]] = {}

    def find_tensors(self, shares: list[Tensor]) -> None:
        """From each share's `OWNER` state, which counts from 1 and is 0 for padding."""
        for flat in shares:
            owners, lengths = self.state[flat].pop(OWNER).unique_consecutive(return_counts=True)
            self._pieces[flat] = owners.long(), lengths.tolist()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Collective. ZeRO calls it with all groups, or with one at a time."""
        scaled = []
        for group in self.param_groups:
            for flat in (flat for flat in group["params"] if flat.grad is not None):
                update = self._adam(flat, group)
                if group["weight_decay"]:
                    scaled.append((flat, update.add_(flat, alpha=group["weight_decay"]), group))
                else:
                    flat.add_(update, alpha=-group["lr"])
        if not scaled:
            return
        squares = [self._squares(*each) for each in scaled]
        dist.all_reduce(total := torch.cat(squares, dim=1), group=self.process_group)
        ratios = torch.where(total.all(0), (total[0] / total[1]).sqrt(), 1)
        of_groups = ratios.split([each.shape[1] for each in squares])
        for (flat, update, group), ratio in zip(scaled, of_groups, strict=True):
            owners, lengths = self._pieces[flat]
            torch._foreach_mul_(update.split(lengths), ratio[owners].unbind())
            flat.add_(update, alpha=-group["lr"])

    def _adam(self, flat: Tensor, group: dict[str, Any]) -> Tensor:
        """It overwrites the gradient, to need no further memory."""
        state, (beta1, beta2), grad = self.state[flat], group["betas"], flat.grad
        assert grad is not None
        step = state["step"].add_(1).double()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        root = torch.div(square, 1 - beta2**step, out=grad).sqrt_().add_(group["eps"])
        return torch.div(mean, root.mul_(1 - beta1**step), out=grad)

    def _squares(self, flat: Tensor, update: Tensor, group: dict[str, Any]) -> Tensor:
        """This rank's parts of the squared norms of weights and update: (2, 1 + tensors)."""
        owners, lengths = self._pieces[flat]
        norms = torch._foreach_norm([*flat.split(lengths), *update.split(lengths)])
        parts = torch.stack(norms).square().view(2, -1)
        return flat.new_zeros(2, 1 + len(group["names"])).index_add_(1, owners, parts)
