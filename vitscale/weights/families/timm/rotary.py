"""Imports DINOv3 from its authors' checkpoints, and exports it to timm, which builds it on Eva."""

from vitscale.models.config import ViTConfig
from vitscale.weights.families.reading import Settings, Tensors, renamed, without
from vitscale.weights.families.timm.epsilon import with_epsilon
from vitscale.weights.families.timm.vit import common_arguments, with_fc_norm
from vitscale.weights.families.writing import ANY, Expressible, completed, mlp_ratio

_NAMES = {f"blocks.{{}}.ls{n}.gamma": f"blocks.{{}}.gamma_{n}" for n in (1, 2)}


def imported(tensors: Tensors, architecture: Settings) -> tuple[Tensors, Settings, list[str]]:
    """The tensors as timm names them, the architecture, and the names of those left out."""
    periods = tensors["rope_embed.periods"]  # Powers of the base, which are stored in 16 bits.
    base = float(f"{periods[-1].item() ** (len(periods) / (len(periods) - 1)):.2g}")
    used, unused = without(tensors, r"rope_embed\.|local_cls_norm\.|.*\.bias_mask")
    for name in [name for name in used if name.endswith(".qkv.bias")]:
        q, _, v = used.pop(name).chunk(3)  # The keys' third is masked.
        used |= {name.replace("qkv.bias", "q_bias"): q, name.replace("qkv.bias", "v_bias"): v}
    used["reg_token"] = used.pop("storage_tokens")
    width = used["reg_token"].shape[-1]
    found = {"position": "rope", "rope_base": base, "heads": width // (4 * len(periods))}
    return used, architecture | found | {"norm_eps": 1e-5}, unused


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
