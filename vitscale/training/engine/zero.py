"""Wraps a model in a DeepSpeed engine."""

import io
import logging
import os
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitscale.config.keys import flatten, nest
from vitscale.config.schema import Precision
from vitscale.console import log
from vitscale.distributed.group import gather_rows
from vitscale.errors import UserError
from vitscale.models.block import Block
from vitscale.models.classifier import Classifier
from vitscale.models.compiling import compiling_with
from vitscale.models.resnet import Unit
from vitscale.training.cost.memory import Footprint, bucket_size, last_bucket_size
from vitscale.training.engine.blocks import attention_backend, speed_up_blocks
from vitscale.training.engine.compiler import Compiler
from vitscale.training.engine.lean import LeanZero
from vitscale.training.job import Job
from vitscale.training.optim.optimizers import build_optimizer

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def import_deepspeed() -> Any:
    # Triton's default cache is under the home folder, where ranks hang on NFS locks.
    os.environ.setdefault("TRITON_CACHE_DIR", f"{tempfile.gettempdir()}/triton-{os.getuid()}")
    logging.disable(logging.WARNING)  # It warns of a missing GPU while it is imported.
    # Its autotuner would have every rank import MLflow, which takes longer than all the rest.
    if hiding := not sys.modules.keys() & {"deepspeed", "mlflow"}:
        sys.modules["mlflow"] = None  # type: ignore[assignment]
    try:
        import deepspeed
    finally:
        if hiding:
            del sys.modules["mlflow"]
        logging.disable(logging.NOTSET)
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if not torch.cuda.is_available():
        # Or it would spend seconds probing its ops, and minutes compiling one for inference.
        deepspeed.ops.__compatible_ops__ = defaultdict(bool)
    return deepspeed


def choose_precision(wanted: Precision, device: torch.device) -> str:
    """`auto` is bf16 on GPUs from Ampere on, fp16 on earlier tensor cores, and otherwise fp32."""
    if wanted == "fp16" and not import_deepspeed().get_accelerator().is_fp16_supported():
        raise UserError("This device cannot train in fp16. Use train.precision=bf16 or fp32.")
    if wanted != "auto":
        return wanted
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"


def deepspeed_config(job: Job, precision: str, device: torch.device) -> dict[str, Any]:
    train, layout = job.recipe.train, job.layout
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": job.layout.micro_batch_size,
        "gradient_accumulation_steps": job.layout.accumulation,
        "gradient_clipping": train.clip,  # DeepSpeed's own default is 1.
        "bf16.enabled": precision == "bf16",
        "fp16.enabled": precision == "fp16",
        # Sums lose too much in 16 bits. LeanZero keeps its own in fp32, and cannot take over the
        # optimizer that DeepSpeed would choose for fp32 sums under ZeRO-1.
        "data_types.grad_accum_dtype": precision if layout.is_lean else "fp32",
        "communication_data_type": train.gradient_dtype,
        "zero_optimization.stage": layout.zero_stage,
        "zero_optimization.overlap_comm": device.type == "cuda",
        "zero_optimization.reduce_bucket_size": bucket_size(job.model.architecture, job.ranks),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers.throughput.enabled": False,  # It synchronises the device twice a step.
    }
    settings |= flatten(job.recipe.deepspeed)
    if train.activation_checkpointing == "selective":
        # ZeRO-3's own linear layer adds its bias in place, and so twice to a product that is kept.
        settings["zero_optimization.memory_efficient_linear"] = False
    return nest(settings)


def _await_input_gradient(block: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """ZeRO-3 frees a block's weights once its input has a gradient: at once, after frozen ones."""
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()


def _reduce_each_parameter_once(zero: Any, model: Classifier) -> None:
    """ZeRO-3 reduces a block once for each call of it, which fails if the model is called twice."""
    for hook in (*zero._leaf_module_hooks, *zero._grad_acc_hooks):
        hook.remove()
    for parameter in model.parameters():
        vars(parameter).pop("ds_z3_leaf_module", None)
    zero.create_reduce_and_remove_grad_hooks()


def _no_news() -> Sequence[float]:
    return ()


class Engine:
    """Steps a model under ZeRO. A step whose loss or gradient is not finite changes nothing."""

    all_news: np.ndarray
    loss: float  # Of the last step, over all ranks.

    def __init__(self, model: Classifier, job: Job, device: torch.device) -> None:
        deepspeed, train, layout = import_deepspeed(), job.recipe.train, job.layout
        self.model, self.device = model, device
        self.precision = choose_precision(train.precision, device)
        if self.precision == "fp32":
            torch.backends.cudnn.allow_tf32 = False
        compiles = job.compiles(on_gpu=device.type == "cuda")
        self.compiler = Compiler(compiles, train.compile is True, layout.zero_stage == 3)
        speed_up_blocks(model, train, device)
        if train.fp8 and device.type == "cuda" and not compiles:
            log.warning("Without train.compile, fp8's casts are likely to cost more than it saves.")
        self._attention = attention_backend(train.attention, device)
        if layout.zero_stage == 3:
            # One gather for a whole block, outside of what is compiled or recomputed.
            blocks = [module for module in model.modules() if isinstance(module, Block | Unit)]
            deepspeed.utils.set_z3_leaf_modules(model, list(set(map(type, blocks))))
            for block in blocks:
                if next(block.parameters()).requires_grad:
                    block.register_forward_pre_hook(_await_input_gradient)
        config = deepspeed_config(job, self.precision, device)
        bucket = Footprint(job.recipe, model.config, self.precision).bucket_size(job.ranks)
        plugin = job.recipe.plugin("optimizer")
        parts = job.objective.rate_factors(1, 1).keys()
        self.optimizer = build_optimizer(
            model, train, bucket if layout.is_lean else None, plugin, parts, job.objective.decayed
        )
        self._rate_factors: Mapping[str, float] = {}
        try:
            with redirect_stdout(io.StringIO()):  # It prints memory reports at any log level.
                self.deepspeed, *_ = deepspeed.initialize(
                    model=model, optimizer=self.optimizer, config=config
                )
        except Exception as error:  # It checks its settings with errors of many types.
            if not job.recipe.deepspeed or isinstance(error, RuntimeError):
                raise
            raise UserError(f"DeepSpeed refuses the recipe's deepspeed section: {error}") from None
        if plugin and self.deepspeed.optimizer.optimizer is not self.optimizer:
            raise UserError(f"DeepSpeed replaces {plugin} with its own, which has no schedule.")
        if layout.zero_stage == 3 and train.objective not in ("supervised", "masked_patch"):
            _reduce_each_parameter_once(self.deepspeed.optimizer, model)
        self.deepspeed.train()
        self.has_dropped_patches = False
        self.process_group = self.deepspeed.seq_data_parallel_group
        self.clock: Callable[[str], None] = lambda part: None  # Told as each part of a step ends.
        self._news = _no_news
        self._own_loss = torch.zeros((), device=device)
        self._accumulation = job.layout.accumulation
        self.declined = False  # Whether the last step was finite, and yet was not applied.
        self._lean: LeanZero | None = None
        if layout.is_lean:
            traffic = DTYPES[train.gradient_dtype]
            sizes = last_bucket_size(model.config, bucket), bucket
            self._lean = LeanZero(
                self.deepspeed, traffic, sizes, self._pool, lambda part: self.clock(part)
            )

    def __call__(self, images: Tensor, **options: Any) -> Tensor:
        self.has_dropped_patches |= options.get("keep") is not None
        # DeepSpeed's forward only sets up its own backward pass, which LeanZero has replaced.
        model = self.model if self._lean else self.deepspeed
        return model(images.to(DTYPES[self.precision]), **options)

    def schedule(self, rate_factors: Mapping[str, float], weight_decay: float | None) -> None:
        """For the next steps. A `weight_decay` of None leaves it as it is."""
        self._rate_factors = rate_factors
        for group in self.optimizer.param_groups:
            if weight_decay is not None and group["decays"]:
                group["weight_decay"] = weight_decay

    def step(
        self, losses: Iterable[Tensor], lr: float, news: Callable[[], Sequence[float]] = _no_news
    ) -> Tensor:
        """One optimizer step from a lazy series of micro-batch losses. Returns their mean.

        `news` is what this rank has to tell the others once its gradients are computed. It travels
        with the gradient's norm, and `all_news` then has a row for each rank.
        """
        if not self.model.training:  # The engine's own flag never changes.
            self.deepspeed.train()
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["scale"] * self._rate_factors.get(group["part"], 1)
        seen, self._news, self.declined = [], news, False
        with self._attention(), compiling_with(self.compiler):
            for loss in losses:
                seen.append(loss.detach())
                self.backward(loss, is_last := len(seen) == self._accumulation)
                if is_last:
                    self._own_loss = torch.stack(seen).mean() if seen[1:] else seen[0]
                self.update(is_last)
        return self._own_loss

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Of a micro-batch. `is_last` says whether it is the last of its step."""
        if self._lean:
            self._lean.backward(loss, is_last)
        else:
            # The factor is 1, or NaN for a non-finite loss, which all ranks see in the norm.
            self.deepspeed.backward(loss * (1 + 0 * loss.detach()))
            self.clock("backward")

    def update(self, is_last: bool) -> None:
        """For after each `backward`. Only a step's last changes the weights."""
        if not self._lean:
            if is_last:
                self._pool(self._own_loss.new_zeros(()))
            self.deepspeed.step()
        elif is_last:
            self._lean.step()
        self.clock("update")

    def decline_steps(self, is_bad: Callable[[float, float], bool]) -> None:
        """From now on a step changes nothing if `is_bad` of its loss and its gradient's norm."""
        apply = self.optimizer.step

        def update(*arguments: Any, **options: Any) -> None:
            # Every ZeRO optimizer has the norm by now. Some call this once for each group.
            self.declined = is_bad(self.loss, float(self.deepspeed.optimizer._global_grad_norm))
            if not self.declined:
                apply(*arguments, **options)

        vars(self.optimizer)["step"] = update

    def eval(self) -> None:
        """Until the next step."""
        self.deepspeed.eval()

    def whole(self, parameter: Tensor) -> Tensor:
        if self.deepspeed.zero_optimization_stage() < 3:
            return parameter.detach()
        # A frozen one may have been prefetched for a backward pass that did not need it.
        self.deepspeed.optimizer._get_param_coordinator()._clean_inflight_param_registry()
        with import_deepspeed().zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def master_weights(self) -> Callable[[Tensor], Tensor]:
        """From a trained parameter to its fp32 master weights, whole.

        Collective. Under ZeRO-3, so is each call of what it returns.
        """
        if self._lean:
            return self._lean.master_weights().__getitem__
        if self.precision == "fp32":
            return self.whole

        def gathered(parameter: Tensor) -> Tensor:
            return import_deepspeed().utils.safe_get_full_fp32_param(parameter).to(self.device)

        if self.deepspeed.zero_optimization_stage() == 3:
            return gathered
        trained: list[Tensor] = [each for each in self.model.parameters() if each.requires_grad]
        return {parameter: gathered(parameter) for parameter in trained}.__getitem__

    def _pool(self, scalar: Tensor) -> float:
        scalars = torch.stack([self._own_loss.reshape(()).to(scalar.dtype), scalar])
        rows = gather_rows(self._news(), self.device, self.process_group, scalars).numpy()
        self.all_news, (losses, total) = rows[:, :-2], rows[:, -2:].sum(0).tolist()
        self.loss = losses / len(rows)
        return float(total)

    @property
    def step_was_applied(self) -> bool:
        return self._was_finite and not self.declined

    @property
    def grad_norm(self) -> float:
        """Of the last step's whole gradient, before clipping."""
        return float(self.deepspeed.optimizer._global_grad_norm) if self._was_finite else torch.nan

    @property
    def _was_finite(self) -> bool:
        return not self.deepspeed.optimizer.overflow

    def close(self) -> None:
        self.deepspeed.destroy()
        torch.nn.functional.linear = torch._C._nn.linear  # ZeRO-3 leaves its own in its place.
