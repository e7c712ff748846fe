"""Small sources, built from a description of their folders."""

import json
import re
import shlex
import zlib

from tests.support.pictures import encode, picture
from tests.support.shards import samples


def images_at(*paths):
    """A distinct JPEG at each path. A path that ends in a slash gets two."""
    names = [n for p in paths for n in ([f"{p}0.jpg", f"{p}1.jpg"] if p.endswith("/") else [p])]
    return {name: encode(picture(zlib.crc32(name.encode()), (16, 16))) for name in names}


def trees_under(*tops):
    """The classes elm and oak within each folder."""
    return images_at(*(f"{top}/{name}/" for top in tops for name in ("elm", "oak")))


def classes_by_file(dataset):
    """For each split, each stored file's class names, joined by +."""
    manifest = json.loads((dataset / "manifest.json").read_text())
    return {
        split: {
            sample["json"]["source"]: "+".join(
                sorted(manifest["classes"][n] for n in sample["json"]["labels"])
            )
            for sample in samples(dataset, split)
        }
        for split in manifest["splits"]
    }


def summary(dataset):
    """Such as {"train": "elm elm oak"}."""
    return {split: " ".join(sorted(f.values())) for split, f in classes_by_file(dataset).items()}


def advised(message, words):
    """The arguments of the first command in a refusal that has these words in it."""
    commands = re.findall(r"^ +vitscale (shard .*)", message, re.MULTILINE)
    fitting = [command for command in commands if words in command]
    assert fitting, message
    return [*shlex.split(fitting[0]), "--workers=1"]
