"""The settings that come with other libraries' weights."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests.support.pictures import picture
from vitscale.api import load
from vitscale.runs.loading import load_model
from vitscale.weights.exporting import export


@pytest.fixture
def oracle():
    """A classifier of transformers', saved in vit/."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.ViTConfig(
        **sizes, intermediate_size=40, image_size=32, num_labels=3, initializer_range=0.3
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    return model


def change(file, **settings):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | settings))


@pytest.fixture
def image():
    picture(0).save("a.png")
    return "a.png"


def test_a_pooler_beside_a_classifier_is_left_out_and_named(cli, oracle, image):
    tensors = safetensors.torch.load(Path("vit/model.safetensors").read_bytes())
    tensors |= {"vit.pooler.dense.weight": torch.eye(32), "vit.pooler.dense.bias": torch.ones(32)}
    safetensors.torch.save_file(tensors, "vit/model.safetensors")
    pixels = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(load("vit").model(pixels), oracle(pixels).logits, rtol=0, atol=1e-4)
    said = cli("predict", "vit", image).err
    assert "Loaded 56 of the 58 tensors" in said
    assert "vit.pooler.dense.weight" in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 4}, "has 4 blocks, and its weights have 3"),
        ({"num_hidden_layers": 2}, "has 2 blocks, and its weights have 3"),
        ({"num_attention_heads": 0}, "not a model that vitscale can load"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "not numbered from 0"),
    ],
)
def test_settings_that_do_not_fit_the_weights(cli, oracle, settings, message):
    change("vit/config.json", **settings)
    assert message in cli("info", "vit", expect=2).err


@pytest.mark.parametrize(
    "settings",
    [
        {"do_rescale": False, "image_mean": [127.5] * 3, "image_std": [100, 110, 120]},
        {"rescale_factor": 1 / 127.5},
        {"image_mean": 0.4, "image_std": 0.3},
        {"do_normalize": False},
    ],
)
def test_pixels_are_normalised_as_transformers_does(oracle, settings):
    change("vit/preprocessor_config.json", **settings)
    image, processor = picture(0, (32, 32)), transformers.AutoImageProcessor.from_pretrained("vit")
    expected = processor(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(load("vit").preprocess(image), expected)


def test_preprocessing_that_is_assumed_or_differs_gets_a_warning(cli, oracle, image):
    assert "assuming" not in cli("predict", "vit", image).err
    change("vit/preprocessor_config.json", do_center_crop=True)
    assert "keeps its proportions" in cli("predict", "vit", image).err
    Path("vit/preprocessor_config.json").unlink()
    assert "assuming pixels in [-1, 1]" in cli("predict", "vit", image).err


def test_labels_may_be_numbers_in_a_table_and_may_repeat_in_a_file(oracle):
    change("vit/config.json", id2label={"2": 5, "0": 7, "1": 6}, layer_norm_eps=1e-6)
    model, info = load_model("vit")
    assert info.classes == ["7", "6", "5"]
    export(model, info.model_copy(update={"loss": "sigmoid"}), "timm", "timm")
    change("timm/config.json", label_names={"1": "b", "0": "a", "2": "c"})
    assert (load("timm").classes, load_model("timm")[1].loss) == (["a", "b", "c"], "sigmoid")
    Path("names").write_text("crane\ncat\ncrane\n")
    assert load_model("vit", classes="names")[1].outputs_for(["cat"]) == [1]


def test_a_file_of_our_own_stands_for_its_folder(trained):
    (file, *_) = (trained / "final").glob("*.safetensors")
    assert load_model(file)[1] == load_model(trained)[1]
