"""Small models of each family, built and saved by their own libraries, with random weights."""

from pathlib import Path

import timm
import torch
import transformers as hf
from timm.models._hub import save_for_hf

_SIZE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_WIDE = {**_SIZE, "intermediate_size": 48}
_TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_TOWERS = {"vision_config": _WIDE, "text_config": _TEXT, "num_labels": 3}
_DECODER = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "mask_ratio": 0.0}
_GATED = {"use_gated_mlp": True, "hidden_act": "silu", "query_bias": False, "value_bias": False}

# The class of each model, and its config's settings.
TRANSFORMERS = {
    "vit-no-bias": ("ViTForImageClassification", {**_WIDE, "qkv_bias": False}),
    "mae": ("ViTMAEForPreTraining", _WIDE | _DECODER),
    "deit": ("DeiTForImageClassification", _WIDE),
    "deit-distilled": ("DeiTForImageClassificationWithTeacher", _WIDE),
    "dinov2": ("Dinov2Model", _SIZE),
    "dinov2-swiglu": ("Dinov2Model", {**_SIZE, "use_swiglu_ffn": True}),
    "dinov2-classifier": ("Dinov2ForImageClassification", _SIZE),
    "dinov2-registers": ("Dinov2WithRegistersForImageClassification", _SIZE),
    "dinov3": ("DINOv3ViTModel", {**_WIDE, "num_register_tokens": 4}),
    "dinov3-gated": ("DINOv3ViTModel", {**_WIDE, **_GATED, "mlp_bias": False, "rope_theta": 50.0}),
    "siglip": ("SiglipModel", _TOWERS),
    "siglip-tower": ("SiglipVisionModel", _WIDE),
    "siglip-classifier": ("SiglipForImageClassification", _TOWERS),
    "clip": ("CLIPModel", _TOWERS),
    "clip-tower": ("CLIPVisionModelWithProjection", _WIDE),
    "clip-classifier": ("CLIPForImageClassification", _TOWERS),
}
# The architecture of each model, and its arguments.
TIMM = {
    "deit3": ("deit3_small_patch16_224", {}),
    "deit-distilled": ("deit_tiny_distilled_patch16_224", {}),
    "dinov2-registers": ("vit_small_patch14_reg4_dinov2", {}),
    "dinov2-swiglu": ("vit_giant_patch14_dinov2", {}),
    "dinov3": ("vit_small_patch16_dinov3_qkvb", {}),
    "dinov3-gated": ("vit_small_plus_patch16_dinov3", {"global_pool": "token"}),
    "siglip": ("vit_base_patch32_siglip_256", {}),
    "siglip-mean": ("vit_base_patch16_siglip_gap_224", {}),
    "clip": ("vit_base_patch16_clip_quickgelu_224", {}),
    "mae-fine-tuned": ("vit_base_patch16_224", {"global_pool": "avg"}),
    "intern": ("vit_intern300m_patch14_448", {}),
    "registers-with-positions": ("vit_base_patch16_224", {"reg_tokens": 2, "proj_bias": False}),
}
TIMM_SIZE = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}


def scrambled(model):
    """With no zero or constant parameter, so that each one matters to the output."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def saved_by_transformers(name, folder):
    kind, settings = TRANSFORMERS[name]
    torch.manual_seed(0)
    model = scrambled(getattr(hf, kind)(getattr(hf, kind).config_class(**settings)))
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text('{"do_normalize": true}')  # The defaults.
    return model


def saved_by_timm(architecture, arguments, folder):
    torch.manual_seed(0)
    model = scrambled(timm.create_model(architecture, num_classes=3, **arguments))
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def transformers_output(model, pixels):
    """The logits of a classifier, and otherwise the pooled output, at any resolution."""
    kind, options = model.config.model_type, {}
    if not kind.startswith("dino") and kind != "timm_wrapper":
        options["interpolate_pos_encoding"] = pixels.shape[-2:] != _size(model.config)
    if kind == "vit_mae":
        return model.vit(pixels, **options).last_hidden_state[:, 0]
    if "Classification" not in type(model).__name__:
        output = getattr(model, "vision_model", model)(pixels, **options)
        return (
            output.last_hidden_state[:, 0] if output.pooler_output is None else output.pooler_output
        )
    return model(pixels, **(options if any(options.values()) else {})).logits


def _size(config):
    size = getattr(config, "vision_config", config).image_size
    return (size, size) if isinstance(size, int) else tuple(size)
