"""transformers' DINOv2, with and without registers, and DINOv3."""

from typing import ClassVar

from torch.nn import functional as F

from vitscale.models.config import ViTConfig
from vitscale.weights.families.hf.family import (
    IMAGENET_PIXELS,
    Family,
    in_blocks,
    only_square,
    projections,
    side,
)
from vitscale.weights.families.hf.vit import ATTENTION_NAMES, OUTER_NAMES
from vitscale.weights.families.reading import Settings, Tensors, as_pair
from vitscale.weights.families.writing import ANY, Expressible, completed, unfused

_TOKENS = {"reg_token": "embeddings.register_tokens", "mask_token": "embeddings.mask_token"}
_BLOCK = {
    "norm1": "norm1",
    "norm2": "norm2",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
}
_MLP = {"mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}
_PACKED_MLP = {"mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"}
_GATED_MLP = {"mlp.gate": "mlp.gate_proj", "mlp.up": "mlp.up_proj", "mlp.fc2": "mlp.down_proj"}


class DINOv2(Family):
    """transformers' DINOv2. DeiT III has the same layers, and is exported as this."""

    model_types = ("dinov2",)
    classes = "Dinov2Model", "Dinov2ForImageClassification"
    marker = r"layer_scale1\.lambda1"
    prefix = "dinov2."
    names: ClassVar = {
        **OUTER_NAMES,
        **_TOKENS,
        **in_blocks("encoder.layer", {**_BLOCK, **ATTENTION_NAMES, **_MLP}),
    }
    names_in_memory = in_blocks("encoder.layer", projections("attention") | _GATED_MLP)
    defaults: ClassVar = {"hidden_act": "gelu", "layer_norm_eps": 1e-6}
    processor: ClassVar = {
        **IMAGENET_PIXELS,
        "size": {"shortest_edge": 256},
        "do_center_crop": True,
        "resample": 3,
    }

    def architecture(self, config: Settings) -> Settings:
        """The fields that the config gives.

        The position table is for image_size, and each pass resizes it to the image processor's
        size.
        """
        patch = as_pair(config["patch_size"])[0]
        gated = {"activation": "swiglu"} if config.get("use_swiglu_ffn") else {}
        return super().architecture(config | {"hidden_act": "gelu"} if gated else config) | {
            "layer_scale": config.get("layerscale_value") or 1.0,
            "position_extent": tuple(size // patch for size in as_pair(config["image_size"])),
            **gated,
        }

    def with_our_names(self, tensors: Tensors) -> Tensors:
        for ours, packed in _PACKED_MLP.items():
            tensors = {name.replace(packed, ours): t for name, t in tensors.items()}
        return super().with_our_names(tensors)

    def imported(self, tensors: Tensors) -> tuple[Tensors, Settings]:
        """Finds the pooling from the head.

        The classifier reads the class token and the patches' mean, unless that half is zero.
        """
        if "head.weight" not in tensors:
            return tensors, {}
        of_token, of_mean = tensors["head.weight"].chunk(2, dim=1)
        if of_mean.any():
            return tensors, {"pool": "token_mean"}
        return tensors | {"head.weight": of_token}, {}

    def expressible(self, shape: ViTConfig) -> Expressible:
        return {
            **only_square(shape),
            "activation": ANY,
            "mlp": ANY if _whole_ratio(shape) else (),
            "norm_eps": ANY,
            "layer_scale": ANY,
            "pool": ["token", "token_mean"],
        }

    def exported(self, shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, Settings]:
        scale, is_gated = shape.layer_scale or 1.0, shape.activation == "swiglu"
        tensors = completed(shape, tensors, qkv_bias=shape.qkv_bias, layer_scale=scale)[1]
        tensors["mask_token"] = 0 * tensors["cls_token"][0]
        if shape.classes and shape.pool == "token":
            tensors["head.weight"] = F.pad(tensors["head.weight"], (0, shape.width))
        return unfused(tensors), {
            "qkv_bias": shape.qkv_bias,
            "layerscale_value": float(scale),
            "use_swiglu_ffn": is_gated,
            "mlp_ratio": _whole_ratio(shape),
        }

    def with_their_names(self, tensors: Tensors) -> Tensors:
        first, second = (tensors[f"blocks.0.{layer}.weight"] for layer in _MLP)
        tensors = super().with_their_names(tensors)
        for ours, packed in _PACKED_MLP.items() if len(first) != second.shape[1] else ():
            tensors = {name.replace(ours, packed): t for name, t in tensors.items()}
        return tensors


def _whole_ratio(shape: ViTConfig) -> int:
    """The whole mlp_ratio, as DINOv2's config needs, or 0 if none gives the MLP's width."""
    share = 2 / 3 if shape.activation == "swiglu" else 1
    ratio = round(shape.mlp / share / shape.width)
    hidden = ratio * shape.width
    if shape.activation == "swiglu":
        hidden = (2 * hidden // 3 + 7) // 8 * 8
    return ratio if hidden == shape.mlp else 0


class DINOv2WithRegisters(DINOv2):
    """transformers' DINOv2 with register tokens."""

    model_types = ("dinov2_with_registers",)
    classes = "Dinov2WithRegistersModel", "Dinov2WithRegistersForImageClassification"
    marker = r"embeddings\.register_tokens"
    prefix = "dinov2_with_registers."

    def architecture(self, config: Settings) -> Settings:
        return super().architecture(config) | {"interpolation": "bicubic_antialiased"}

    def expressible(self, shape: ViTConfig) -> Expressible:
        return {**super().expressible(shape), "registers": ANY}

    def exported(self, shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, Settings]:
        tensors, settings = super().exported(shape, tensors)
        return tensors, settings | {"num_register_tokens": shape.registers}


class DINOv3(Family):
    """transformers' DINOv3, of which it has no classifier."""

    model_types = ("dinov3_vit",)
    classes = "DINOv3ViTModel", ""
    marker = r"embeddings\.patch_embeddings\.weight"
    prefix = ""
    names: ClassVar = {
        **_TOKENS,
        "cls_token": "embeddings.cls_token",
        "patch_embed.proj": "embeddings.patch_embeddings",
        "norm": "norm",
        **in_blocks("layer", {**_BLOCK, **projections("attention"), **_GATED_MLP}),
    }
    defaults: ClassVar = {"hidden_act": "gelu", "layer_norm_eps": 1e-5}
    processor: ClassVar = {**IMAGENET_PIXELS, "size": side(224)}

    def architecture(self, config: Settings) -> Settings:
        is_gated, name = config.get("use_gated_mlp"), config["hidden_act"]
        if is_gated and name not in ("silu", "swish"):
            raise ValueError(f"its MLP is gated by {name}")
        return super().architecture(config | {"hidden_act": "gelu"} if is_gated else config) | {
            "position": "rope",
            "rope_base": config.get("rope_theta", 100.0),
            "layer_scale": config.get("layerscale_value") or 1.0,
            "qkv_bias": None,
            **({"activation": "swiglu"} if is_gated else {}),
        }

    def with_our_names(self, tensors: Tensors) -> Tensors:
        """Renames the tensors, and drops the empty one that a model without registers has."""
        return super().with_our_names({name: t for name, t in tensors.items() if t.numel()})

    def expressible(self, shape: ViTConfig) -> Expressible:
        free = dict.fromkeys(("activation", "norm_eps", "layer_scale", "registers"), ANY)
        return {**free, "position": ["rope"], "rope_base": ANY, "classes": [0]}

    def exported(self, shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, Settings]:
        biases = {
            key: getattr(shape, key) for key in ("qkv_bias", "key_bias", "proj_bias", "mlp_bias")
        }
        scale, is_gated = shape.layer_scale or 1.0, shape.activation == "swiglu"
        tensors = completed(shape, tensors, **biases, layer_scale=scale)[1]
        token = tensors["cls_token"]
        tensors = {"reg_token": token[:, :0], "mask_token": 0 * token, **tensors}
        tensors = unfused(tensors, ("qkv", "fc1") if is_gated else ("qkv",))
        return {name.replace(".fc1.", ".up."): t for name, t in tensors.items()}, {
            "query_bias": shape.qkv_bias,
            "key_bias": shape.qkv_bias and shape.key_bias,
            "value_bias": shape.qkv_bias,
            "proj_bias": shape.proj_bias,
            "mlp_bias": shape.mlp_bias,
            "use_gated_mlp": is_gated,
            "layerscale_value": float(scale),
            "num_register_tokens": shape.registers,
            "rope_theta": float(shape.rope_base),
        }
