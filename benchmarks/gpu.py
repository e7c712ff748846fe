"""What `make gpu` runs: one GPU's figures within ten minutes, the most useful first.

Each part is printed as it ends. The last parts run only if there is time left.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import harness  # noqa: F401

from vitscale.config.recipes import load_recipe

CHECKOUT = Path(__file__).parent.parent
GOALS = {"l16_i21k": 1300, "l16_dino": 240, "h14_i21k": 500}  # Images a second on an H100.


class Part(NamedTuple):
    name: str
    arguments: list[str]  # Python's.
    summary: Callable[[str], str]  # From what it prints.
    required: bool = True


def bench(recipe: str, settings: list[str], *more: str, required: bool = True) -> Part:
    """With the images that one of 8 GPUs gets, and the loader."""

    def summary(output: str) -> str:
        found = json.loads(output)
        goal = f" (the goal on an H100 is {GOALS[recipe]:,})" if recipe in GOALS else ""
        return (
            f"{found['images_per_second']:,.0f} images/s on {found['device']}{goal}, "
            f"{found['mfu']:.0%} MFU, {found['peak_memory_gb']:.1f} GB, "
            f"{found['data_wait']:.0%} waiting for images"
        )

    share = f"train.batch_size={load_recipe(recipe).train.batch_size // 8}"
    words = ["bench", recipe, share, *more, *settings, "--devices=1", "--seconds=8", "--json"]
    return Part(" ".join([recipe, *more]), ["-m", "vitscale", *words], summary, required)


def beside_timm(model: str, settings: list[str], required: bool = True) -> Part:
    def summary(output: str) -> str:
        (row,) = json.loads(output)
        return "{ours:,.0f} images/s against {peer:,.0f}, a ratio of {ratio:.2f}".format(**row)

    words = ["--models", model, "--variants", "as shipped", "--rounds=3", "--json"]
    words += ["--set", *settings] if settings else []
    return Part(f"{model}'s step beside timm", ["benchmarks/step.py", *words], summary, required)


def parts(settings: list[str]) -> list[Part]:
    workers = min(8, len(os.sched_getaffinity(0)))
    tests = ["-m", "pytest", "--quiet", "-m", "gpu", f"--numprocesses={workers}"]
    found = [
        bench("l16_i21k", settings),
        bench("l16_dino", settings),
        bench("l16_mae", settings),
        bench("l16_deit3_i21k", settings),
        beside_timm("L/16", settings),
        Part("the GPU tests", tests, lambda output: output.splitlines()[-1]),
        bench("h14_i21k", settings, required=False),
        beside_timm("H/14", settings, required=False),
    ]
    if find_spec("torchao"):
        found.insert(-1, bench("l16_i21k", settings, "train.fp8=true", required=False))
    return found


def run(part: Part, seconds: float) -> tuple[bool, str]:
    """Whether all is well, and what there is to say."""
    with subprocess.Popen(
        [sys.executable, *part.arguments],
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, log = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return not part.required, "not measured, as the time ran out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its loader workers.
    if process.returncode:
        return False, f"failed\n{output[-3000:]}{log[-3000:]}"
    return True, part.summary(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    parser.add_argument("--start", type=int, default=1, metavar="N", help="begin at the Nth part")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    deadline, failures = time.monotonic() + options.seconds, 0
    for number, part in list(enumerate(parts(options.set), 1))[options.start - 1 :]:
        started = time.monotonic()
        is_well, said = run(part, max(0, deadline - started))
        failures += not is_well
        print(f"{number}. {part.name}, {time.monotonic() - started:.0f} s: {said}", flush=True)
    sys.exit(failures > 0)
