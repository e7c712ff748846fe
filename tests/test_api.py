import io
import json
import re
import shutil

import fsspec
import pytest
import torch
from PIL import Image

from tests.support.pictures import encode, picture, write_files
from tests.support.runs import CHECKOUT
from vitscale.api import UserError, load, open_dataset, open_webdataset


def test_a_plain_loop_gives_evaluates_loss(cli, trained, dataset):
    model, preprocess, classes = load(trained).at((24, 32))
    images = open_dataset(dataset, "val", preprocess)
    pixels, labels = next(iter(torch.utils.data.DataLoader(images, batch_size=37)))
    expected = json.loads(cli("evaluate", trained, dataset, "--resolution=24x32", "--json").out)
    loss = torch.nn.functional.cross_entropy(model(pixels), labels).item()
    assert loss == pytest.approx(expected["loss"], rel=1e-5)
    assert classes == images.classes == ["blue", "green", "red"]
    assert model.patch_features(pixels).shape == (37, 3, 4, 32)
    assert torch.equal(images[-1][0], pixels[36])


def test_all_of_a_samples_labels_are_given_on_request(cli, tmp_path):
    both, one = encode(picture(0)), encode(picture(1))
    write_files(tmp_path / "in", {"a/0.jpg": both, "c/0.jpg": both, "b/1.jpg": one})
    cli("shard", "in", "out", "--workers=1")
    assert sorted(label for _, label in open_dataset("out", labels="lowest")) == [0, 1]
    assert sorted(labels for _, labels in open_dataset("out", labels="list")) == [[0, 2], [1]]
    images = open_dataset("out", transform=Image.Image.tobytes)
    _, targets = next(iter(torch.utils.data.DataLoader(images, batch_size=2)))
    assert sorted(targets.tolist()) == [[0, 1, 0], [1, 0, 1]]
    with pytest.raises(UserError, match="lowest, list, multi_hot, not 'all'"):
        open_dataset("out", labels="all")
    write_files(tmp_path / "in", {f"b/{n}.jpg": encode(picture(n)) for n in range(2, 9)})
    cli("shard", "in", "mostly", "--workers=1")
    with pytest.raises(UserError, match="A few images of train"):
        open_dataset("mostly")


def test_mistakes_are_user_errors(trained, dataset):
    with pytest.raises(UserError, match="16 or 24"):
        load(trained, resolution=20)
    with pytest.raises(UserError, match="Its splits"):
        open_dataset(dataset, "dev")
    vit = load(trained)
    with pytest.raises(UserError, match="one of bilinear, bicubic"):
        vit.at(32, "nearest")
    with pytest.raises(UserError, match="truncated"):
        vit.preprocess(Image.open(io.BytesIO(encode(picture(0, (200, 200)))[:-400])))
    with pytest.raises(ValueError, match="not 'features'"):
        vit.model(torch.zeros(1, 3, 16, 16), "features")


def test_frozen_weights_stay_frozen_at_another_resolution(trained):
    (vit := load(trained)).model.requires_grad_(False).head.requires_grad_()
    trainable = [name for name, p in vit.at(32).model.named_parameters() if p.requires_grad]
    assert trainable == ["head.weight", "head.bias"]


@pytest.mark.slow
def test_the_manuals_examples_run(trained, dataset, images):
    page = (CHECKOUT / "docs/python.md").read_text().partition("## Using a model")[2]
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.S))
    places = {"hf://google/vit-base-patch16-224": trained, "/data/in1k": dataset}
    for old, new in {**places, "cat.jpg": next(images.glob("val/red/*"))}.items():
        code = code.replace(old, str(new))
    exec(code, names := {})
    assert names["label"] == "red"


@pytest.mark.slow
def test_forked_workers_read_from_s3_after_their_parent_has(dataset, s3):
    fsspec.filesystem("s3").put(str(dataset), s3, recursive=True)
    remote = open_dataset(s3, transform=Image.Image.tobytes)
    expected = remote.__getitems__(range(len(remote)))
    loader = torch.utils.data.DataLoader(
        remote, 8, num_workers=2, collate_fn=list, timeout=60, multiprocessing_context="fork"
    )
    assert [sample for batch in loader for sample in batch] == expected


def contents(pairs):
    return [(image.tobytes(), label) for image, label in pairs]


def test_the_streaming_view_gives_each_sample_once(dataset, s3):
    expected = contents(open_dataset(dataset).__getitems__(range(100)))
    fsspec.filesystem("s3").put(str(dataset), s3, recursive=True)
    for root in (dataset, s3):
        assert contents(open_webdataset(root).to_tuple("image", "cls")) == expected
    stream = open_webdataset(dataset, shuffle=50, seed=0).to_tuple("image", "cls")
    assert stream.classes == ["blue", "green", "red"]
    assert contents(stream) == contents(stream) != expected
    loader = torch.utils.data.DataLoader(stream, None, num_workers=2, timeout=60)
    assert sorted(contents(loader)) == sorted(expected)


@pytest.mark.parametrize(("ranks", "workers"), [(2, 1), (3, 2), (7, 5), (128, 2)])
def test_ranks_stream_equally_many_samples_and_each_one_once(dataset, monkeypatch, ranks, workers):
    keys, counts = [], set()
    for rank in range(ranks):
        taken = []
        for worker in range(workers):
            place = {"RANK": rank, "WORLD_SIZE": ranks, "WORKER": worker, "NUM_WORKERS": workers}
            for name, value in place.items():
                monkeypatch.setenv(name, str(value))
            taken.append(list(open_webdataset(dataset, shuffle=10)))
            keys += [sample["__key__"] for sample in taken[-1] if not sample["padding"]]
        counts.add(tuple(map(len, taken)))
    assert len(keys) == len(set(keys)) == 100
    assert [sum(each) for each in counts] == [-(-100 // ranks)]


def test_streaming_a_damaged_shard_raises(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    shutil.copy(copy / "train/train-000000.tar", copy / "train/train-000001.tar")
    with pytest.raises(UserError, match=r"000001\.tar is damaged"):
        list(open_webdataset(copy))


def test_weights_with_settings_that_are_unknown_are_refused(trained, tmp_path):
    copy = shutil.copytree(trained / "final", tmp_path / "copy")
    description = json.loads((copy / "model.json").read_text())
    description["model"]["architecture"]["rotary"] = True
    (copy / "model.json").write_text(json.dumps(description))
    with pytest.raises(UserError, match=r"does not know: architecture\.rotary"):
        load(copy)
