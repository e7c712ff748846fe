"""The files beside a dataset's manifest: the lists of what was left out, and timm's description."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from data_prep.shard_job import EXCLUDED, REJECTS, remove_if_empty, write_json
from vitscale.data.manifest import Manifest, version_folder
from vitscale.storage.locations import Location

TIMM_INFO = "_info.json"


def write_list(
    file: Location, earlier: Manifest, lines: Iterable[Mapping[str, Any]]
) -> dict[str, Counter[str]]:
    """Add to the lines that the manifest counts, and count the new ones by split and reason."""
    text, reasons = bytearray(), defaultdict[str, Counter[str]](Counter)
    room = {
        name: sum((split.rejected if file.name == REJECTS else split.excluded).values())
        for name, split in earlier.splits.items()
    }
    for old in file.read().splitlines(keepends=True) if room and file.exists() else ():
        if room.get(split := json.loads(old)["split"]):
            room[split] -= 1
            text += old
    for line in lines:
        text += json.dumps(line).encode() + b"\n"
        reasons[line["split"]][line["reason"]] += 1
    file.write(text)
    return reasons


def restore_top_files(root: Location, manifest: Manifest) -> None:
    """Make these files agree with the manifest, whether or not an append got to write that."""
    for name in (REJECTS, EXCLUDED):
        write_list(root / name, manifest, ())
    write_timm_info(root, manifest)
    present = version_folder(root, manifest.appends)
    version_folder(root, manifest.appends + 1).remove()
    for name in present.entries():
        if not name.endswith(".idx"):
            (present / name).remove()
    for folder in (present, present.parent):
        remove_if_empty(folder)


def write_timm_info(root: Location, manifest: Manifest) -> None:
    """Write the description that timm reads.

    timm opens only shards inside the folder. An _info.json that is not ours is left alone.
    """
    file = root / TIMM_INFO
    if file.exists() and not file.read(0, 100).startswith(b'{"writer": "vitscale"'):
        return
    splits = {
        name: {
            "name": name,
            "num_samples": split.samples,
            "filenames": [shard.path for shard in split.shards],
            "shard_lengths": [shard.samples for shard in split.shards],
        }
        for name, split in manifest.splits.items()
        if all(shard.tar(root) == root / shard.path for shard in split.shards)
    }
    write_json(file, {"writer": "vitscale", "splits": splits})
