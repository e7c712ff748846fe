"""`vitscale predict` on a folder of 100,000 small images, beside a transformers pipeline.

IMAGES are shrunk to 32 px and repeated. Both run the `tiny` recipe's ViT, with the same random
weights, on all cores, and write each file's five likeliest classes to a CSV file. Our time is the
whole command's. The pipeline's leaves out its start, and has the batch size, workers and threads
that were fastest in a trial. It takes about four minutes on two cores.
"""

import csv
import io
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import harness
from PIL import Image

CORES = len(os.sched_getaffinity(0))
SIDE, TOP, TRIAL_IMAGES = 32, 5, 2048


def write_images(images: Path, count: int, folder: Path) -> Path:
    small = []
    for _, data in harness.repeated(images, 200):
        image = Image.open(io.BytesIO(data)).convert("RGB").resize((SIDE, SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        small.append(file.getvalue())
    folder.mkdir()
    for number, data in zip(range(count), itertools.cycle(small)):
        (folder / f"{number:07d}.jpg").write_bytes(harness.with_comment(data, number))
    return folder


def write_model(folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    config = transformers.ViTConfig(
        **shape, num_attention_heads=4, image_size=SIDE, patch_size=8, num_labels=10
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE}).save_pretrained(folder)


def ours(model: Path, images: Path, table: Path) -> tuple[float, float]:
    """The command's seconds, and its peak memory in MB. On a CPU it is one process."""
    command = [sys.executable, "-m", "vitscale", "predict", model, images, "--out", table]
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=Path(__file__).parent.parent)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("vitscale predict failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def peer(model: Path, images: Path, table: Path) -> float:
    """Its seconds."""
    import torch
    import transformers

    multiprocessing.set_start_method("fork", force=True)  # The default, outside this process.
    pipeline = transformers.pipeline("image-classification", str(model), device="cpu")
    files = sorted(map(str, images.iterdir()))

    def seconds(files: list[str], batch_size: int, workers: int, threads: int) -> float:
        torch.set_num_threads(threads)
        started = time.perf_counter()
        # Given a dataset, and not a list, it yields the results as they come.
        dataset = transformers.pipelines.pt_utils.PipelineDataset(files, str, {})
        results = pipeline(dataset, top_k=TOP, batch_size=batch_size, num_workers=workers)
        with table.open("w", newline="") as file:
            csv.writer(file).writerows(rows(files, results))
        return time.perf_counter() - started

    def rows(files: list[str], results: Iterator[Any]) -> Iterator[list[Any]]:
        yield ["file", "label", "probability"]
        for name, best in zip(files, results, strict=True):
            yield [name, *(each[key] for each in best for key in ("label", "score"))]

    half = max(1, CORES // 2)
    layouts = {(0, CORES), (half, half), (half, CORES), (CORES, 1), (CORES, CORES)}
    choices = [(batch_size, *layout) for batch_size in (32, 128, 256) for layout in sorted(layouts)]
    best = min(choices, key=lambda choice: seconds(files[:TRIAL_IMAGES], *choice))
    print("The pipeline has batch size {}, {} workers, {} threads.".format(*best), file=sys.stderr)
    return seconds(files, *best)


def elsewhere(function: Callable[..., Any], *arguments: Path) -> Any:
    """Linux would count this process's memory towards the peak of each command that it starts."""
    to_stderr = os.dup2, (2, 1)  # Libraries print as they load.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), *to_stderr) as pool:
        return pool.submit(function, *arguments).result()


def check_agreement(table: Path, other: Path) -> None:
    with table.open(newline="") as first, other.open(newline="") as second:
        for a, b in zip(csv.DictReader(first), csv.DictReader(second), strict=True):
            if (
                a["file"] != b["file"]
                or abs(float(a["probability"]) - float(b["probability"])) > 1e-4
            ):
                sys.exit(f"The results differ: {a} and {b}")


def measure(images: Path, count: int, scratch: Path) -> list[harness.Row]:
    elsewhere(write_model, model := scratch / "model")
    few = write_images(images, count // 10, scratch / "few")
    many = write_images(images, count, scratch / "many")
    few_seconds, few_memory = ours(model, few, scratch / "few.csv")
    seconds, memory = ours(model, many, scratch / "many.csv")
    peer_seconds = elsewhere(peer, model, many, scratch / "peer.csv")
    check_agreement(scratch / "many.csv", scratch / "peer.csv")
    sizes = f"{count:,} images / {count // 10:,}"
    return [
        harness.rate_row("images a second", count / seconds, count / peer_seconds),
        harness.limit_row(f"time for {sizes}", seconds / few_seconds, 11),
        harness.limit_row(f"peak MB for {sizes}", memory, few_memory),
    ]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="the larger folder's images")
    options = parser.parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
    with tempfile.TemporaryDirectory() as scratch:
        harness.show(measure(options.images, options.count, Path(scratch)), options.json)
