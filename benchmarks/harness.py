"""What the benchmarks share: their command line, their table, and their test images."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))  # They measure this checkout.
# Or transformers would take kernels.py, in this folder, for Hugging Face's package of that name.
sys.modules["kernels"] = None  # type: ignore[assignment]

Row = dict[str, Any]


def parser(description: str | None, reads_images: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    count, text = (None, "a folder of class folders") if reads_images else ("?", "not needed")
    arguments.add_argument("images", type=Path, nargs=count, metavar="IMAGES", help=text)
    arguments.add_argument("--json", action="store_true", help="print the rows as JSON")
    return arguments


def rate_row(name: str, ours: float, peer: float) -> Row:
    """More is better."""
    return {"name": name, "ours": ours, "peer": peer, "ratio": ours / peer}


def limit_row(name: str, ours: float, limit: float) -> Row:
    """Less is better, and the peer is a limit. Using none of it gives a ratio of 1."""
    return {"name": name, "ours": ours, "peer": limit, "ratio": limit / ours if ours else 1.0}


def show(rows: list[Row], as_json: bool) -> None:
    if as_json:
        known = [{key: None if v != v else v for key, v in row.items()} for row in rows]  # No NaN.
        print(json.dumps(known, indent=1))
        return
    width = max(len(row["name"]) for row in rows)
    columns = {key: max(10, 2 + len(key)) for key in rows[0] if key != "name"}
    print(" " * width + "".join(key.rjust(size) for key, size in columns.items()))
    for row in rows:
        cells = (
            f"{row[key]:>{size}.{3 if key == 'ratio' else 4}g}" for key, size in columns.items()
        )
        print(row["name"].ljust(width) + "".join(cells))


def alternate(*contenders: Callable[[], int], rounds: int = 3) -> list[float]:
    """Each contender's median rate, taking turns. A contender returns how many images it did."""
    rates: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, seen in zip(contenders, rates, strict=True):
            started = time.perf_counter()
            seen.append(contender() / (time.perf_counter() - started))
    return [statistics.median(seen) for seen in rates]


def repeated(images: Path, count: int) -> Iterator[tuple[str, bytes]]:
    """`count` distinct JPEG files: the given ones again and again, each with its own comment."""
    files = [f for f in sorted(images.glob("*/*")) if f.suffix.lower() in (".jpg", ".jpeg")]
    if not files:
        sys.exit(f"{images} has no JPEGs in class folders")
    for number in range(count):
        file = files[number % len(files)]
        yield f"{file.parent.name}/{number}.jpg", with_comment(file.read_bytes(), number)


def with_comment(jpeg: bytes, number: int) -> bytes:
    return jpeg[:2] + b"\xff\xfe\x00\x0a" + number.to_bytes(8) + jpeg[2:]


def write_repeated(images: Path, count: int, folder: Path) -> Path:
    for name, data in repeated(images, count):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
