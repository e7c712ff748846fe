import numpy as np
import pytest

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from tests.support.pictures import COLOURS, encode, picture, write_files


@pytest.fixture(scope="session")
def imbalanced(tmp_path_factory):
    """Blue, green and red as 12 to 3 to 1, in colours so faint that they overlap."""
    root, files = tmp_path_factory.mktemp("imbalanced"), {}
    for seed, (split, scale) in enumerate([("train", 10), ("val", 7)]):
        for (name, colour), share in zip(COLOURS.items(), (12, 3, 1), strict=True):
            faint = 128 + (np.array(colour) - 128) / 8
            for n in range(scale * share):
                files[f"{split}/{name}/{n}.jpg"] = encode(
                    picture((seed, share, n), (16, 16), faint)
                )
    source = write_files(root / "source", files)
    shard(ShardJob(source=str(source), dataset=str(root / "data"), shard_samples=50))
    return root / "data"


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    """Every image has several labels: photo, and one for each channel that is a little brighter."""
    root, rng = tmp_path_factory.mktemp("tagged"), np.random.default_rng(0)
    files, rows = {}, ["file,labels"]
    for n in range(240):
        while not (bright := rng.random(3) < (0.7, 0.4, 0.15)).any():
            pass
        files[f"{n}.jpg"] = encode(picture(n, (16, 16), 118 + 25 * bright))
        rows.append(f"{n}.jpg,{'|'.join(['photo', *np.array(['r', 'g', 'b'])[bright]])}")
    source, labels = write_files(root / "source", files), root / "labels.csv"
    labels.write_text("\n".join(rows))
    options = {"labels": str(labels), "val_per_class": 20, "shard_samples": 50}
    shard(ShardJob(source=str(source), dataset=str(root / "data"), **options))
    return root / "data"
