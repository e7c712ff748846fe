"""Imports and exports timm's VisionTransformer and its distilled DeiT.

timm's config names an architecture and leaves the rest to its code, so what the tensors do not tell
is known here by that name.
"""

import math
import re

from vitscale.models.config import ViTConfig
from vitscale.weights.families.reading import (
    Settings,
    Tensors,
    UnsupportedError,
    activation_of,
    patch_size,
    renamed,
    with_class_position,
    with_fused_qkv,
    with_one_head,
)
from vitscale.weights.families.timm.epsilon import with_epsilon
from vitscale.weights.families.timm.resnets import HYBRIDS
from vitscale.weights.families.writing import (
    ANY,
    Expressible,
    completed,
    mlp_ratio,
    with_register_positions,
    with_two_heads,
)

# These have a ViT's name or tensors, and compute something else.
_LOOKALIKES = (
    r"rope|relpos|_rpn_|_xp_|18x2|_mci_|_pe_|radio|sapiens|lingbot"
    r"|resnet\d|_r_|vit_(d|p|dp)(wee|little)"
)
# The width and the heads of each size, by the first pattern that is in an architecture's name.
_SIZES = {
    "tiny": (192, 3),
    "xsmall|wee": (256, 4),
    "little": (320, 5),
    "small": (384, 6),
    "medium": (512, 8),
    "betwixt": (640, 10),
    "base_patch16_gap_224": (768, 16),
    "base_patch.._plus": (896, 14),
    "base": (768, 12),
    "so150m2": (832, 13),
    "so150m": (896, 14),
    "large|intern300m": (1024, 16),
    "so400m": (1152, 16),
    "huge_plus": (1280, 20),
    "huge": (1280, 16),
    "giantopt": (1536, 16),
    "giant_.*(dinov2|tipsv2)": (1536, 24),
    "giant_": (1408, 16),
    "gigantic": (1664, 16),
    "7b": (4096, 32),
}
_TANH = r"(patch32|giantopt_patch16|so400m_patch16)_siglip|large_patch16_siglip(_gap)?_512"
# Arguments that change what the tensors compute, and the values that vitscale's ViT has.
_FIXED = {
    "norm_layer": (None, "layernorm"),
    "attn_layer": (None, "", "attn"),
    "pool_include_prefix": (None, False),
    "rope_type": (None, "dinov3"),
    "rope_rotate_half": (None, True),
    "rope_grid_indexing": (None, "ij"),
    "rope_grid_offset": (None, 0),
    "use_post_norm": (None, False),
}
# timm's other names for a tensor, and those in the checkpoints that its models' authors published.
_NAMES = {
    "dist_token": "reg_token",
    "register_tokens": "reg_token",
    "fc_norm": "norm",
    "blocks.{}.gamma_1": "blocks.{}.ls1.gamma",
    "blocks.{}.gamma_2": "blocks.{}.ls2.gamma",
    "blocks.{}.mlp.fc1_g": "blocks.{}.mlp.gate",
    "blocks.{}.mlp.fc1_x": "blocks.{}.mlp.up",
    "blocks.{}.mlp.w1": "blocks.{}.mlp.gate",
    "blocks.{}.mlp.w2": "blocks.{}.mlp.up",
    "blocks.{}.mlp.w12": "blocks.{}.mlp.fc1",
    "blocks.{}.mlp.w3": "blocks.{}.mlp.fc2",
}
_CHUNK = re.compile(r"(?<=^blocks\.)\d+\.(?=\d+\.)")  # DINOv2 trains its blocks in groups.
_POOLS = {"token": "token", "avg": "mean", "map": "attention"}


def stated(name: str, config: Settings) -> Settings:
    """What the config says of the architecture. Raises ValueError if that is not supported."""
    given = config.get("model_args") or {}
    if not re.match(r"(vit|deit3?|flexivit)_", name) or re.search(_LOOKALIKES, name):
        raise UnsupportedError(f"its architecture is {name}")
    if odd := [key for key, fine in _FIXED.items() if given.get(key) not in fine]:
        raise ValueError(f"its {odd[0]} is {given[odd[0]]}")
    is_rotary = "dinov3" in name
    pool = given.get("global_pool", config.get("global_pool")) or ("avg" if is_rotary else None)
    if pool and pool not in _POOLS:
        raise ValueError(f"it pools by {pool}")
    usual = (
        "quick_gelu" if "quickgelu" in name else "gelu_tanh" if re.search(_TANH, name) else "gelu"
    )
    is_gated = given.get("act_layer") in ("silu", "swish")
    rotary = {"position": "rope", "rope_base": given.get("rope_temperature", 100.0)}
    return {
        "depth": given.get("depth"),
        "width": given.get("embed_dim"),
        "activation": "swiglu" if is_gated else activation_of(given.get("act_layer") or usual),
        "norm_eps": 1e-5
        if is_rotary or ("_clip_" in name and not given.get("norm_layer"))
        else 1e-6,
        "pool": _POOLS.get(pool or ""),
        "last_norm": None if given.get("final_norm", "intern" not in name) else "none",
        "interpolation": "bilinear_centres" if "flexivit" in name else "bicubic_antialiased",
        **({"position": "none"} if given.get("pos_embed") in ("none", "") else {}),
        **(rotary if is_rotary else {}),
    }


def imported(
    tensors: Tensors, architecture: Settings, config: Settings
) -> tuple[Tensors, Settings]:
    """Our tensors, and `architecture` with what they add to it."""
    found, given = dict(architecture), config.get("model_args") or {}
    if "fc_norm.weight" in tensors:
        if "norm.weight" in tensors:
            raise ValueError("it has a norm both before and after its pooling")
        found |= {"last_norm": "after_pool", "pool": found["pool"] or "mean"}
    if "_gap_" in config.get("architecture", ""):
        found["pool"] = found["pool"] or "mean"
    if "dist_token" in tensors:
        found["pool"] = "distilled"
    is_meta = "register_tokens" in tensors  # Its table has no entries for the registers.
    tensors = with_fused_qkv({renamed(_CHUNK.sub("", n), _NAMES): t for n, t in tensors.items()})
    tensors = with_one_head(tensors) if "head_dist.weight" in tensors else tensors
    found.setdefault("heads", _heads(config, len(tensors["patch_embed.proj.weight"])))
    if "blocks.0.ls1.gamma" in tensors:
        found["layer_scale"] = given.get("init_values") or 1e-5
    if len(tensors["blocks.0.mlp.fc1.weight"]) != tensors["blocks.0.mlp.fc2.weight"].shape[1]:
        found["activation"] = "swiglu"
    elif found["activation"] == "swiglu":
        raise ValueError("its activation is silu, with no gate")
    if "pos_embed" in tensors and not is_meta:
        tensors = with_class_position(tensors, _has_only_patches(tensors, found["resolution"]))
    return tensors, found


def _heads(config: Settings, width: int) -> int | None:
    """The number of heads, or None if the config does not say or names a model of another width."""
    given, name = config.get("model_args") or {}, config.get("architecture", "")
    named_width, heads = next((s for key, s in _SIZES.items() if re.search(key, name)), (0, None))
    return given.get("num_heads") or (
        heads if given.get("embed_dim", named_width) == width else None
    )


def _has_only_patches(tensors: Tensors, resolution: tuple[int, int] | None) -> bool:
    """Whether the table leaves out the tokens before the patches, as DeiT III's does."""
    entries, patch = tensors["pos_embed"].shape[1], patch_size(tensors)
    prefix = sum(tensors[name].shape[1] for name in ("cls_token", "reg_token") if name in tensors)
    patches = math.prod(side // patch for side in resolution or (0,))
    if patches in (entries, entries - prefix):
        return patches == entries
    return (
        math.isqrt(entries) ** 2 == entries
        and math.isqrt(entries - prefix) ** 2 != entries - prefix
    )


def expressible(shape: ViTConfig) -> Expressible:
    free = ("layer_scale", "qk_norm", "class_token", "registers", "last_norm", "pre_norm")
    # Each of timm's architectures brings one of these: gates, a ResNet or a distillation token.
    is_gated, is_plain = shape.activation == "swiglu", not shape.stages
    pools = ["token", "mean"] if is_gated else ["token", "mean", "attention"]
    if is_plain and not is_gated and shape.registers == 1 and shape.last_norm == "before_pool":
        pools.append("distilled")
    return {
        **dict.fromkeys((*free, "norm_eps"), ANY),
        "activation": ANY if is_plain or not is_gated else (),
        "stages": [(), *HYBRIDS],
        "pool": pools,
    }


def exported(shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, str, Settings]:
    """The tensors, the architecture that is the starting point, and its `model_args`."""
    name = "vit_base_patch16_clip_224" if shape.norm_eps == 1e-5 else "vit_base_patch16_224"
    if shape.activation == "swiglu":
        name = "vit_giant_patch14_dinov2"
    if shape.pool == "distilled":
        name = "deit_base_distilled_patch16_224"
    name = HYBRIDS.get(shape.stages, name)
    biases = {"qkv_bias": shape.qkv_bias, "patch_bias": not shape.pre_norm}
    shape, tensors = completed(shape, tensors, **biases)
    tensors = with_epsilon(shape, tensors, 1e-5 if "_clip_" in name else 1e-6)
    tensors = with_register_positions(shape, tensors)
    arguments = common_arguments(shape) | {
        "mlp_ratio": mlp_ratio(shape.mlp_outputs, shape.width),
        "act_layer": "silu" if shape.activation == "swiglu" else shape.activation,
        "init_values": shape.layer_scale or 0,
        "pre_norm": shape.pre_norm,
        "final_norm": shape.last_norm != "none",
        "fc_norm": shape.last_norm == "after_pool",
        "reg_tokens": 0 if shape.pool == "distilled" else shape.registers,
    }
    if shape.pool == "distilled":
        tensors = with_two_heads(tensors)
        tensors["dist_token"] = tensors.pop("reg_token")
    return with_fc_norm(shape, tensors), name, arguments


def common_arguments(shape: ViTConfig) -> Settings:
    return {
        "img_size": shape.resolution,
        "patch_size": shape.patch // shape.reduction,
        "embed_dim": shape.width,
        "depth": shape.depth,
        "num_heads": shape.heads,
        "class_token": shape.has_class_token,
        "global_pool": {ours: theirs for theirs, ours in _POOLS.items()}.get(shape.pool, "token"),
        "qk_norm": shape.qk_norm,
        "qkv_bias": shape.qkv_bias,
    }


def with_fc_norm(shape: ViTConfig, tensors: Tensors) -> Tensors:
    table = {"norm": "fc_norm"} if shape.last_norm == "after_pool" else {}
    return {renamed(name, table): tensor for name, tensor in tensors.items()}
