"""How sharding's time and memory grow from 100,000 to 1,000,000 small images in 21,841 classes.

The source is a tar of per-class tars. Its images are 32 px thumbnails of IMAGES. A hundredth more
is then appended to the larger dataset.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import harness
from PIL import Image

CLASSES = 21_841


def member(name: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(data)
    return header.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % 512)


def write_source(file: Path, thumbnails: list[bytes], count: int, first: int = 0) -> None:
    with file.open("wb") as archive:
        for label in range(min(CLASSES, count)):
            images = (
                member(f"{n}.JPEG", harness.with_comment(thumbnails[n % len(thumbnails)], n))
                for n in range(first + label, first + count, CLASSES)
            )
            archive.write(member(f"whole/n{label:08d}.tar", b"".join(images) + bytes(1024)))
        archive.write(bytes(1024))


def shard(folder: str, *options: str) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the largest process."""
    places = f"{folder}/whole.tar", f"{folder}/out"
    started = time.perf_counter()
    job = subprocess.Popen(
        [sys.executable, "-m", "vitscale", "shard", *places, *options],
        stdout=sys.stderr,
        cwd=Path(__file__).parent.parent,
    )
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit("sharding failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def measure(thumbnails: list[bytes], count: int) -> list[tuple[float, float]]:
    """Of sharding, and of an append in which a tenth of the images are there already."""
    with tempfile.TemporaryDirectory() as folder:
        write_source(Path(folder, "whole.tar"), thumbnails, count)
        whole = shard(folder)
        write_source(Path(folder, "whole.tar"), thumbnails, count // 100, count - count // 1000)
        return [whole, shard(folder, "--append")]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="the smaller of the two sizes")
    options = parser.parse_args()
    thumbnails = []
    for _, data in harness.repeated(options.images, 200):
        Image.open(io.BytesIO(data)).convert("RGB").resize((32, 32)).save(
            out := io.BytesIO(), "JPEG"
        )
        thumbnails.append(out.getvalue())
    sizes = options.count, 10 * options.count
    (small, _), (large, appended) = (measure(thumbnails, count) for count in sizes)
    rows = [
        harness.limit_row(
            "seconds for 10 times the images (limit: 11 times)", large[0], 11 * small[0]
        ),
        harness.limit_row("largest process at the smaller size, MB", small[1], 1000),
        harness.limit_row("largest process at the larger size, MB", large[1], 1000),
        harness.limit_row("seconds to append (limit: a tenth)", appended[0], large[0] / 10),
        harness.limit_row("largest process of the append, MB", appended[1], 1000),
    ]
    harness.show(rows, options.json)
