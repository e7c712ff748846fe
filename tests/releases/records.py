"""The releases that pin.py has recorded."""

import json
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
RECORDS = {file.stem: json.loads(file.read_text()) for file in sorted(HERE.glob("*.json"))}


def unpack(release, folder):
    """Its commands name what it stored by relative paths, so they must run in that folder."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return RECORDS[release]
