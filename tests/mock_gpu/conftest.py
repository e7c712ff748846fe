import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.mock_gpu.steps import call_plainly, skip_device_set_up
from tests.support.runs import execute
from tests.support.servers import lacking, require


@pytest.fixture(scope="session")
def on_h100(tmp_path_factory):
    """Calls a function in a process whose CUDA runtime is the mock in h100.cpp."""
    require("g++")
    if not (torch.version.cuda and (triton := find_spec("triton"))):
        lacking("a CUDA build of PyTorch, with Triton")
    folder = tmp_path_factory.mktemp("h100")
    headers = Path(triton.origin).parent / "backends/nvidia/include"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    execute([*command, Path(__file__).with_name("h100.cpp"), "-o", folder / "h100.so"])
    environment = {
        "LD_PRELOAD": str(folder / "h100.so"),
        "CUDA_VISIBLE_DEVICES": "0",
        "DS_ACCELERATOR": "cuda",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):  # The first call starts the process.
            pool.submit(skip_device_set_up).result()
        yield lambda *call, **options: pool.submit(call_plainly, *call, **options).result()
