"""Sources in the shapes that users download."""

import io
import json
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet
import webdataset


def tar_of(files, compression="", links=()):
    """`links` are (name, target, type)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
        for name, target, kind in links:
            member = tarfile.TarInfo(name)
            member.linkname, member.type = target, kind
            tar.addfile(member)
    return buffer.getvalue()


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            # With no time of writing, the same files give the same bytes.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def class_tars(files, prefix=""):
    """From CLASS/NAME files to a CLASS.tar of each, as ImageNet is published."""
    classes = {}
    for path, data in sorted(files.items()):
        label, _, name = path.partition("/")
        classes.setdefault(label, {})[name] = data
    return {f"{prefix}{label}.tar": tar_of(members) for label, members in classes.items()}


def write_webdataset(pattern, pairs, per_shard=10):
    """(image, label number) pairs, written by webdataset's own ShardWriter."""
    pattern.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(pattern), maxcount=per_shard, verbose=0) as writer:
        for number, (image, label) in enumerate(pairs):
            writer.write({"__key__": f"{number:06d}", "jpg": image, "cls": label, "json": {"n": 1}})


def parquet_of(pairs, names):
    """The schema and metadata that Hugging Face's `datasets` writes."""
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pyarrow.table(
        {
            "image": [{"bytes": image, "path": f"{n}.jpg"} for n, (image, _) in enumerate(pairs)],
            "label": [label for _, label in pairs],
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, buffer, row_group_size=7)
    return buffer.getvalue()
