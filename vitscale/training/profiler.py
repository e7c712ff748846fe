"""A PyTorch profiler trace of a few steps, for chrome://tracing or Perfetto."""

import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from vitscale.console import log
from vitscale.runs.folder import RunFolder
from vitscale.storage.locations import Location

_WARM_UP_STEPS = 3


class Profiler:
    """Traces `steps` steps, once this start of the run is past its first few."""

    def __init__(self, run: Location, steps: int, device: torch.device) -> None:
        self._run, self._steps, self._device = run, steps, device
        self._seen = self._first = 0
        self._trace: profile | None = None

    def stepped(self, step: int) -> None:
        self._seen += 1
        if self._steps and self._seen == _WARM_UP_STEPS:
            on_gpu = [ProfilerActivity.CUDA] if self._device.type == "cuda" else []
            self._first, self._trace = step + 1, profile(activities=[ProfilerActivity.CPU, *on_gpu])
            self._trace.start()
        elif self._seen == _WARM_UP_STEPS + self._steps:
            self.close()

    def close(self) -> None:
        if self._trace is None:
            return
        trace, self._trace = self._trace, None
        trace.stop()
        if self._seen == _WARM_UP_STEPS:  # The run ended before a step was traced.
            return
        file = RunFolder(self._run).profile(self._first)
        with tempfile.TemporaryDirectory() as folder:
            trace.export_chrome_trace(f"{folder}/trace.json")
            file.write(Path(folder, "trace.json").read_bytes())
        log.info("Wrote a profiler trace to %s", file)
