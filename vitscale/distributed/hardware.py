"""Datasheet figures of the GPUs that people train on."""

import re
from typing import NamedTuple


class GPU(NamedTuple):
    """One GPU model's datasheet figures."""

    reported_as: str  # Whole words in the name that the driver gives.
    tflops: float  # Dense 16-bit matrix products, summed in fp32.
    memory_gb: float
    link_gb_per_s: float  # To another GPU of the node, one way.


GPUS = {  # A special model stands before the general one.
    "b300": GPU("B300", 2250, 270, 900),
    "gb200": GPU("GB200", 2500, 186, 900),
    "b200": GPU("B200", 2250, 180, 900),
    "gh200": GPU("GH200", 989, 96, 150),
    "h200-nvl": GPU("H200 NVL", 835, 141, 64),
    "h200": GPU("H200", 989, 141, 450),
    "h100-pcie": GPU("H100 PCIe", 756, 80, 64),
    "h100-nvl": GPU("H100 NVL", 835, 94, 64),
    "h100": GPU("H100", 989, 80, 450),
    "a100": GPU("A100", 312, 80, 300),
    "a100-40gb": GPU("A100", 312, 40, 300),
    "rtx-pro-6000": GPU("RTX PRO 6000", 504, 96, 64),
    "rtx-5090": GPU("RTX 5090", 210, 32, 64),
    "rtx-4090": GPU("RTX 4090", 165, 24, 32),
    "rtx-a6000": GPU("RTX A6000", 155, 48, 32),
    "l40s": GPU("L40S", 362, 48, 32),
    "l4": GPU("L4", 121, 24, 32),
    "a40": GPU("A40", 150, 48, 32),
    "v100": GPU("V100", 125, 32, 150),
}


def identify(device_name: str) -> GPU | None:
    known = GPUS.values()
    return next((gpu for gpu in known if re.search(rf"\b{gpu.reported_as}\b", device_name)), None)
