"""Published backbones, from the Hugging Face Hub."""

import pytest
import torch
import transformers

from tests.support.backbones import transformers_output
from tests.support.pictures import picture
from vitscale import api
from vitscale.errors import VitscaleError
from vitscale.weights.hub import from_hub

pytestmark = pytest.mark.slow

CLASSES = {
    "facebook/dinov2-small": "Dinov2Model",
    "facebook/dinov2-with-registers-small": "Dinov2WithRegistersModel",
    "facebook/vit-mae-base": "ViTMAEForPreTraining",
    "google/siglip-base-patch16-224": "SiglipVisionModel",
}


@pytest.mark.parametrize("name", CLASSES)
@torch.no_grad()
def test_features_and_preprocessing_are_transformers(name):
    try:
        from_hub(name)
    except VitscaleError as error:
        pytest.skip(str(error))
    unmasked = {"mask_ratio": 0.0} if "mae" in name else {}
    theirs = getattr(transformers, CLASSES[name]).from_pretrained(name, **unmasked).eval()
    loaded, image = api.load(f"hf://{name}"), picture(0, (512, 256))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(image, return_tensors="pt").pixel_values
    torch.testing.assert_close(loaded.preprocess(image), pixels[0], rtol=0, atol=0.04)

    torch.manual_seed(0)
    native = [(518, 518)] if "dinov2" in name else []
    for size in [(224, 224), (112, 336), *native]:
        pixels = torch.randn(1, 3, *size)
        found, expected = (
            loaded.at(size).model.features(pixels),
            transformers_output(theirs, pixels),
        )
        print(name, size, f"{(found - expected).abs().max():.1e}")
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
