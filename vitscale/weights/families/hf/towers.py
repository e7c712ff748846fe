"""The vision towers of transformers' CLIP and SigLIP."""

from typing import ClassVar

import torch

from vitscale.models.config import ViTConfig
from vitscale.weights.families.hf.family import (
    UNGATED,
    Family,
    in_blocks,
    only_square,
    projections,
)
from vitscale.weights.families.reading import Settings, Tensors, without
from vitscale.weights.families.writing import ANY, Expressible, completed, unfused

_BLOCK = {
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
    **projections("self_attn", "out_proj"),
}
_NAMES = {
    "patch_embed.proj": "embeddings.patch_embedding",
    "pos_embed": "embeddings.position_embedding.weight",
    "norm": "post_layernorm",
    "head": "classifier",
    **in_blocks("encoder.layers", _BLOCK),
}
_DEFAULTS = {"num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224}
_BESIDE_THE_TOWER = r"text_model\.|\w+_projection\.|logit_(scale|bias)|embeddings\.position_ids"


class CLIP(Family):
    """CLIP's vision tower.

    Its pooled output is the class token. Its classifier reads the patches, with no last norm.
    """

    model_types = ("clip_vision_model", "clip")
    classes = "CLIPVisionModel", "CLIPForImageClassification"
    marker = r"embeddings\.class_embedding"
    prefix = "vision_model."
    has_fixed_pixels = True
    names: ClassVar = {
        **_NAMES,
        "cls_token": "embeddings.class_embedding",
        "norm_pre": "pre_layrnorm",  # As transformers spells it.
    }
    defaults: ClassVar = {**_DEFAULTS, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    processor: ClassVar = {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 224},
        "do_center_crop": True,
        "resample": 3,
    }

    def unused(self, has_head: bool) -> str:
        return _BESIDE_THE_TOWER + r"|post_layernorm\." if has_head else _BESIDE_THE_TOWER

    def imported(self, tensors: Tensors) -> tuple[Tensors, Settings]:
        tensors["cls_token"] = tensors["cls_token"][None, None]
        tensors["pos_embed"] = tensors["pos_embed"][None]
        if "head.weight" in tensors:
            return tensors, {"pool": "mean", "last_norm": "none"}
        return tensors, {"last_norm": "after_pool"}

    def expressible(self, shape: ViTConfig) -> Expressible:
        classifier: Expressible = {"pool": ["mean"], "class_token": [True], "last_norm": ["none"]}
        return {
            **only_square(shape),
            "activation": UNGATED,
            "norm_eps": ANY,
            "pre_norm": [True],
            **(classifier if shape.classes else {}),
        }

    def exported(self, shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, Settings]:
        tensors = completed(shape, tensors, patch_bias=False)[1]
        token = tensors["cls_token"] = tensors["cls_token"].flatten()
        tensors["pos_embed"] = tensors["pos_embed"][0]
        last_norm = {"norm.weight": torch.ones_like(token), "norm.bias": 0 * token}
        return unfused(last_norm | tensors), _nested(self, shape, {})


class SigLIP(Family):
    """SigLIP's vision tower.

    Its pooled output is an attention pool's. Its classifier reads the mean of the patches.
    """

    model_types = ("siglip_vision_model", "siglip")
    classes = "SiglipVisionModel", "SiglipForImageClassification"
    marker = r"embeddings\.patch_embedding\.bias"
    prefix = "vision_model."
    has_fixed_pixels = True
    names: ClassVar = {
        **_NAMES,
        "attn_pool.latent": "head.probe",
        "attn_pool.qkv_weight": "head.attention.in_proj_weight",
        "attn_pool.qkv_bias": "head.attention.in_proj_bias",
        "attn_pool.proj": "head.attention.out_proj",
        "attn_pool.norm": "head.layernorm",
        "attn_pool.mlp.fc1": "head.mlp.fc1",
        "attn_pool.mlp.fc2": "head.mlp.fc2",
    }
    defaults: ClassVar = {**_DEFAULTS, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    processor: ClassVar = {"resample": 3}

    def unused(self, has_head: bool) -> str:
        return _BESIDE_THE_TOWER + r"|head\." if has_head else _BESIDE_THE_TOWER

    def imported(self, tensors: Tensors) -> tuple[Tensors, Settings]:
        tensors["pos_embed"] = tensors["pos_embed"][None]
        for kind in ("weight", "bias") if "attn_pool.latent" in tensors else ():
            fused = tensors.pop(f"attn_pool.qkv_{kind}")
            q, kv = fused.tensor_split([len(fused) // 3])
            tensors |= {f"attn_pool.q.{kind}": q, f"attn_pool.kv.{kind}": kv}
        return tensors, {}

    def expressible(self, shape: ViTConfig) -> Expressible:
        pool = "mean" if shape.classes else "attention"
        return {**only_square(shape), "activation": UNGATED, "norm_eps": ANY, "pool": [pool]}

    def exported(self, shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, Settings]:
        tensors = completed(shape, tensors)[1]
        tensors["pos_embed"] = tensors["pos_embed"][0]
        for kind in ("weight", "bias") if shape.pool == "attention" else ():
            parts = [tensors[f"attn_pool.{layer}.{kind}"] for layer in ("q", "kv")]
            tensors[f"attn_pool.qkv_{kind}"] = torch.cat(parts)
        tensors, _ = without(tensors, r"attn_pool\.(q|kv)\.")
        return unfused(tensors), _nested(self, shape, {"vision_use_head": not shape.classes})


def _nested(family: Family, shape: ViTConfig, settings: Settings) -> Settings:
    """The settings for config.json. A classifier's are nested, as its config has both towers."""
    if not shape.classes:
        return settings
    tower = family.common_settings(shape) | settings
    return {"model_type": family.model_types[1], "vision_config": tower}
