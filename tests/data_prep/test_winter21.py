"""Real photographs in the shape of the ImageNet-21k download, with all that goes wrong in it."""

import json

import fsspec
import pytest
from PIL import Image

from tests.support.archives import class_tars, tar_of
from tests.support.pictures import encode, odd_images, picture, write_files
from tests.support.runs import column, small
from tests.support.shards import rejects, samples
from vitscale.storage.locations import Location

pytestmark = pytest.mark.slow


def test_from_the_archive_to_s3_to_training_with_every_file_accounted_for(
    cli, real_data, s3, tmp_path
):
    photos = sorted(real_data.glob("imagenet-sample/*/*"))
    files = {f"{photo.parent.name}/{photo.name}": photo.read_bytes() for photo in photos}
    first, second = photos[0].parent.name, photos[1].parent.name
    odd = {f"{first}/{kind} é.v2.JPEG": data for kind, (data, _) in odd_images().items()}
    twins = {f"{second}/twin{n}.JPEG": photos[n].read_bytes() for n in (1, 5, 6)}
    broken = {
        f"{first}/cut.JPEG": photos[7].read_bytes()[:5000],
        f"{first}/empty.JPEG": b"",
        f"{first}/dot.JPEG": encode(picture(0, (2, 2))),
    }
    files |= odd | twins | broken
    tars = class_tars(files | {f"{first}/.DS_Store": b"x"}, "winter21_whole/")
    Location.of(f"{s3}/winter21_whole.tar.gz").write(tar_of(tars, "gz"))
    leaked = {f"{n}.png": Image.open(photos[n]).resize((200, 200)) for n in (10, 11)}
    write_files(tmp_path / "test", {name: encode(image, "PNG") for name, image in leaked.items()})

    options = ["--short-side=256", "--exclude=test", "--shard-size=1", "--workers=2"]
    cli("shard", f"{s3}/winter21_whole.tar.gz", f"{s3}/shards", *options)
    cli("pretrain", *small(f"{s3}/shards", f"{s3}/run", "data.workers=1", "train.loss=sigmoid"))
    assert column(f"{s3}/run", "damaged_samples") == [0] * 10

    fsspec.filesystem("s3").get(f"{s3}/shards", str(copy := tmp_path / "copy"), recursive=True)
    kept = [sample["json"]["source"] for sample in samples(copy)]
    merged = [name for sample in samples(copy) for name in sample["json"].get("duplicates", [])]
    fates = [kept, merged, list(rejects(copy, "excluded")), list(rejects(copy))]
    assert sorted(name for fate in fates for name in fate) == sorted(
        f"winter21_whole/{n}" for n in files
    )
    assert [len(fate) for fate in fates] == [198 + len(odd), 3, 2, 3]
    facts = json.loads(cli("info", f"{s3}/shards", "--json").out)["splits"]["train"]
    assert facts["rejected"] == {"truncated": 1, "empty": 1, "too small": 1}
    assert (facts["duplicates"], facts["short_sides"]) == (3, [40, 256, 256])
    assert Image.open(copy / "preview.jpg").size == (6 * 224, 4 * 246)
