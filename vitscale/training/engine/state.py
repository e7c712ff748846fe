"""Reads and writes ZeRO's partitioned state as whole fp32 tensors, by parameter name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from vitscale.distributed.world import World
from vitscale.errors import Stopped, UserError
from vitscale.training.engine.importing import import_deepspeed
from vitscale.training.objective import Objective
from vitscale.training.optim.lamb import Lamb
from vitscale.training.optim.muon import UPDATE, Muon
from vitscale.training.replicated import (
    BUFFERS,
    OBJECTIVE_STATE,
    check_forms,
    forms,
    model_buffers,
    objective_state,
)
from vitscale.weights.description import AVERAGE, MODEL, Progress
from vitscale.weights.tensors import stored_dtype

if TYPE_CHECKING:
    from vitscale.training.engine.zero import ZeroEngine

_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class ZeroState:
    """The `EngineState` of protocol.py, which says what each method does."""

    def __init__(
        self,
        engine: "ZeroEngine",
        world: World,
        initial: dict[str, Tensor],
        objective: Objective,
    ) -> None:
        self._deepspeed = import_deepspeed()
        self._engine, self.world = engine, world
        self._zero = engine.deepspeed.optimizer
        self._stage_3 = engine.deepspeed.zero_optimization_stage() == 3
        self._parameters = dict(engine.model.named_parameters())
        self.shapes = {name: tuple(initial[name].shape) for name in self._parameters}
        # ZeRO keeps no master copy of these, and in 16 bits the parameters are rounded.
        self._frozen = {n: initial[n] for n, p in self._parameters.items() if not p.requires_grad}
        self._trained = [name for name in self._parameters if name not in self._frozen]

        # What a checkpoint holds: the names of the tensors of each kind.
        self.kinds: dict[str, list[str]] = {MODEL: list(self._parameters)}
        for group in engine.optimizer.param_groups:
            for kind in group["kinds"]:
                self.kinds.setdefault(kind, []).extend(group["names"])
        self._objective = objective
        self._forms = {kind: forms(self._replicated(kind)) for kind in (BUFFERS, OBJECTIVE_STATE)}
        self.dtypes: dict[str, torch.dtype] = {}  # Of the tensors that fp32 may not hold exactly.
        for kind, named in self._forms.items():
            for name, (shape, dtype) in named.items():
                self.kinds.setdefault(kind, []).append(name)
                self.shapes[name], self.dtypes[name] = shape, stored_dtype(dtype)
        self._masters = self._create_optimizer_state()
        if isinstance(engine.optimizer, Muon):
            engine.optimizer.whole = self
        if isinstance(engine.optimizer, Lamb):
            self._set_lamb_pieces(engine.optimizer)
        if engine.precision != "fp32":
            # DeepSpeed copied its master weights from parameters that were already rounded.
            for name in self._trained:
                self._set_partition(MODEL, name, self.broadcast(initial[name], rank=0))
        if engine.precision == "fp16":
            self._zero.loss_scaler.raise_error_at_min_scale = False  # A callback ends such a run.

    def broadcast(self, value: Tensor, rank: int) -> Tensor:
        value = value.to(self._engine.device).contiguous()
        if self.world.size > 1:
            dist.broadcast(value, src=rank, group=self._engine.process_group)
        return value

    def get(self, kind: str, name: str) -> Tensor:
        if kind in self._forms:
            return self._leaders_copy(kind, name)
        if name in self._frozen:  # It may have been changed by hand, as an EMA teacher is.
            now, exact = self._engine.whole(self._parameters[name]).cpu(), self._frozen[name].cpu()
            return torch.where(now == exact.to(now.dtype), exact, now.float())
        if kind == UPDATE and self.world.size == 1 and not self._stage_3:  # Wanted in every step.
            mapping = vars(self._parameters[name])["_hp_mapping"]
            return mapping.get_hp_fragment(kind).view(self.shapes[name]).to(self._engine.device)
        if kind == MODEL:
            return self._deepspeed.utils.safe_get_full_fp32_param(self._parameters[name])
        return self._deepspeed.utils.safe_get_full_optimizer_state(self._parameters[name], kind)

    def set(self, kind: str, name: str, value: Tensor) -> None:
        if kind in self._forms:
            self._replicated(kind)[name].detach().copy_(value)
        elif name in self._frozen:
            self._frozen[name] = value.cpu()
        else:
            self._set_partition(kind, name, value)
        if kind == MODEL:
            self._compute_with(name, value)

    def update_average(self, decay: float, steps: int) -> None:
        """Polyak averaging of this rank's share, after the run's `steps`th applied step.

        The weights of the steps so far sum to 1, so the initial model leaves no trace.
        """
        states = self._engine.optimizer.state
        for master in self._masters:
            states[master][AVERAGE].lerp_(master.detach(), (1 - decay) / (1 - decay**steps))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        # In fp32, the model may be computing with the master weights themselves.
        masters = [flat.detach().clone() for flat in self._masters]
        for name in self._trained:
            self._compute_with(name, self.get(AVERAGE, name))
        try:
            yield
        except Stopped:  # After any other failure the ranks cannot be counted on to take part.
            self._restore_masters(masters)
            raise
        self._restore_masters(masters)

    def loss_scaler(self) -> dict[str, float]:
        if self._engine.precision != "fp16" or not self._zero.loss_scaler.dynamic:
            return {}
        return {field: getattr(self._zero.loss_scaler, field) for field in _SCALER_FIELDS}

    def restore_counters(self, progress: Progress) -> None:
        for state in self._engine.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(progress.step - progress.skipped_steps)
        for field in self.loss_scaler().keys() & progress.loss_scaler.keys():
            setattr(self._zero.loss_scaler, field, progress.loss_scaler[field])

    def _set_lamb_pieces(self, lamb: Lamb) -> None:
        """Tells LAMB where each tensor lies in the flat shares, which each stage lays out anew."""
        pieces: list[dict[int, slice]] = [{} for _ in self._masters]
        for group_number, group in enumerate(lamb.param_groups):
            for number, name in enumerate(group["names"]):
                parameter = self._parameters[name]
                if self._stage_3:
                    key = self._zero.get_param_id(parameter)
                    share, start, size = self._zero.grad_position[key]
                    pieces[share][number] = slice(start, start + size)
                elif mapping := vars(parameter)["_hp_mapping"]:  # None if other ranks have it all.
                    at = mapping.hp_fragment_address
                    pieces[group_number][number] = slice(at.start, at.start + at.numel)
        for flat, of_share in zip(self._masters, pieces, strict=True):
            lamb.set_pieces(flat, of_share)
        lamb.process_group, lamb.device = self._engine.process_group, self._engine.device

    def _replicated(self, kind: str) -> dict[str, Tensor]:
        if kind == BUFFERS:
            return model_buffers(self._engine.model)
        return objective_state(self._objective)

    def _leaders_copy(self, kind: str, name: str) -> Tensor:
        check_forms(tensors := self._replicated(kind), self._forms[kind])
        own = tensors[name].detach().to(self._engine.device, self.dtypes[name])
        leaders = self.broadcast(own.clone(), rank=0)
        differs = (~torch.isclose(own, leaders, rtol=0, atol=0, equal_nan=True)).any().float()
        dist.all_reduce(differs, group=self._engine.process_group)
        # Training never reads batch normalisation's statistics, and PyTorch keeps rank 0's too.
        if differs and not name.endswith((".running_mean", ".running_var")):
            raise UserError(
                f"{name} differs between the ranks, so no checkpoint can hold it. Update it in "
                "after_step, from statistics of the global batch."
            )
        return leaders

    def _compute_with(self, name: str, value: Tensor) -> None:
        parameter = self._parameters[name]
        with self._deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.data.copy_(value)

    def _restore_masters(self, masters: list[Tensor]) -> None:
        for flat, saved in zip(self._masters, masters, strict=True):
            flat.data.copy_(saved)
        for name in self._trained:
            self._compute_with(name, self.get(MODEL, name))

    def _set_partition(self, kind: str, name: str, value: Tensor) -> None:
        utils, parameter = self._deepspeed.utils, self._parameters[name]
        set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self._stage_3:
            # The whole-tensor setters fail when the ranks do not divide the tensor.
            set_weight = utils.safe_set_local_fp32_param
            set_moment = utils.safe_set_local_optimizer_state
            padded = F.pad(value.flatten(), (0, -value.numel() % self.world.size))
            value = padded.chunk(self.world.size)[self.world.rank]
        if kind == MODEL:
            set_weight(parameter, value)
        else:
            set_moment(parameter, value, kind)

    def _create_optimizer_state(self) -> list[Tensor]:
        """Creates the optimizer's state, and returns this rank's flat shares of the master weights.

        torch would create it in the first step, and ZeRO would then link only one group's.
        """
        optimizer, groups = self._engine.optimizer, self._engine.optimizer.param_groups
        if self._stage_3:
            flats = self._zero.fp32_partitioned_groups_flat
            owners = self._zero.sub_group_to_group_id
            masters = [(flat, groups[owners[number]]) for number, flat in enumerate(flats)]
            if isinstance(optimizer, Muon) and len(masters) > len(groups):
                raise UserError("Muon needs a larger deepspeed.zero_optimization.sub_group_size.")
        else:
            masters = [(flat, group) for group in groups for flat in group["params"]]
        for flat, group in masters:
            state = optimizer.state[flat] = {k: torch.zeros_like(flat) for k in group["kinds"]}
            if group["counts_steps"]:
                state["step"] = torch.zeros((), device=flat.device)
            if group["matrices"]:
                state[UPDATE] = torch.zeros_like(flat)
            if AVERAGE in state:
                state[AVERAGE].copy_(flat.detach())
        if not self._stage_3:
            self._zero._relink_hp_params_optimizer_state()
        return [flat for flat, _ in masters]
