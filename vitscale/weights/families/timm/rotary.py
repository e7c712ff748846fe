"""Models with rotary positions, out to timm. It builds DINOv3 from its Eva, not its ViT."""

from vitscale.models.config import ViTConfig
from vitscale.weights.families.reading import Settings, Tensors, renamed
from vitscale.weights.families.timm.epsilon import with_epsilon
from vitscale.weights.families.timm.vit import common_arguments, with_fc_norm
from vitscale.weights.families.writing import ANY, Expressible, completed, mlp_ratio

_NAMES = {f"blocks.{{}}.ls{n}.gamma": f"blocks.{{}}.gamma_{n}" for n in (1, 2)}


def expressible(shape: ViTConfig) -> Expressible:
    free = ("layer_scale", "qk_norm", "class_token", "registers", "rope_base", "norm_eps")
    return {
        **dict.fromkeys(free, ANY),
        "position": ["rope"],
        "activation": ["gelu", "swiglu"],
        "pool": ["token", "mean"],
        "last_norm": ["before_pool", "after_pool"],
    }


def exported(shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, str, Settings]:
    biases = {"qkv_bias": shape.qkv_bias, "key_bias": shape.key_bias}
    shape, tensors = completed(shape, tensors, **biases, layer_scale=shape.layer_scale or 1.0)
    tensors = with_fc_norm(shape, with_epsilon(shape, tensors, 1e-5))
    arguments = common_arguments(shape) | {
        "mlp_ratio": mlp_ratio(shape.mlp, shape.width),
        "swiglu_mlp": shape.activation == "swiglu",
        "attn_type": "rope" if shape.qkv_bias and shape.key_bias else "eva",
        "init_values": shape.layer_scale,
        "use_fc_norm": shape.last_norm == "after_pool",
        "num_reg_tokens": shape.registers,
        "rope_temperature": shape.rope_base,
    }
    tensors = {renamed(name, _NAMES): tensor for name, tensor in tensors.items()}
    return tensors, "vit_base_patch16_dinov3", arguments
