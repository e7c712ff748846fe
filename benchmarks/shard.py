"""Images a second on one core, to shards with a short side of 256, beside Pillow and ShardWriter.

The plain script decodes each image and resizes it with Pillow's defaults. The tuned one uses DCT
scaling and the bilinear filter, and does not decode images that are small enough already. Both
only resize and write; vitscale also checks, hashes, shuffles, indexes and syncs.
"""

import io
import os
import tempfile
from pathlib import Path

import harness
import webdataset
from PIL import Image

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob

SIDE = 256


def ours(source: Path, out: Path) -> int:
    job = ShardJob(source=str(source), dataset=str(out), short_side=SIDE)
    return shard(job, workers=1).splits["train"].samples


def pillow(source: Path, out: Path, tuned: bool) -> int:
    files = sorted(source.glob("*/*"))
    classes = {folder.name: number for number, folder in enumerate(sorted(source.iterdir()))}
    with webdataset.ShardWriter(f"{out}-%06d.tar", verbose=0) as writer:
        for number, file in enumerate(files):
            data = file.read_bytes()
            image = Image.open(io.BytesIO(data))
            if min(image.size) > SIDE or not tuned:
                width, height = (round(side * SIDE / min(image.size)) for side in image.size)
                if tuned:
                    image.draft("RGB", (width, height))
                method = Image.Resampling.BILINEAR if tuned else None
                small = image.convert("RGB")
                if min(small.size) > SIDE:
                    small = small.resize((width, height), method)
                    small.save(buffer := io.BytesIO(), "JPEG", quality=90)
                    data = buffer.getvalue()
            writer.write(
                {"__key__": f"{number:08d}", "jpg": data, "cls": classes[file.parent.name]}
            )
    return len(files)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=3000)
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        source = harness.write_repeated(options.images, options.count, Path(folder, "source"))
        rate, plain, tuned = harness.alternate(
            lambda: ours(source, Path(tempfile.mkdtemp(dir=folder))),
            lambda: pillow(source, Path(tempfile.mkdtemp(dir=folder), "peer"), tuned=False),
            lambda: pillow(source, Path(tempfile.mkdtemp(dir=folder), "peer"), tuned=True),
        )
    rows = [
        harness.rate_row("images/s a core, beside a plain Pillow script", rate, plain),
        harness.rate_row("images/s a core, beside a tuned Pillow script", rate, tuned),
    ]
    harness.show(rows, options.json)
