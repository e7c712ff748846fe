"""A small dataset of generated JPEGs that cost as much to decode as photographs do."""

import logging
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from vitscale.console import log

_COUNT, _CLASSES = 256, 2


def generated_dataset(folder: Path, resolution: tuple[int, int]) -> Path:
    """Shards generated JPEGs, and returns the dataset's folder.

    For a model of 224 px they are like ImageNet's: 500 x 375, and about 110 kB.
    """
    scale = min(resolution) / 224 if min(resolution) < 128 else 1
    width, height = max(8, round(500 * scale)), max(8, round(375 * scale))
    rng = np.random.default_rng(0)
    for number in range(_COUNT):
        shapes = cv2.resize(rng.integers(40, 216, (6, 8, 3), np.int16), (width, height))
        pixels = shapes + rng.integers(-28, 29, (height, width, 1), np.int16)
        file = folder / "images" / f"class-{number % _CLASSES}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(simplejpeg.encode_jpeg(pixels.astype(np.uint8), quality=91))
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        shard(ShardJob(source=str(folder / "images"), dataset=str(folder / "dataset")))
    finally:
        log.setLevel(level)
    return folder / "dataset"
