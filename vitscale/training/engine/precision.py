"""Chooses the precision of training."""

import torch

from vitscale.config.schema import Precision
from vitscale.errors import UserError
from vitscale.training.engine.importing import import_deepspeed

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def choose_precision(wanted: Precision, device: torch.device) -> str:
    """The precision. `auto` is bf16 from Ampere on, fp16 on earlier tensor cores, or else fp32."""
    if wanted == "fp16" and not import_deepspeed().get_accelerator().is_fp16_supported():
        raise UserError("This device cannot train in fp16. Use train.precision=bf16 or fp32.")
    if wanted != "auto":
        return wanted
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
