"""transformers' ViT, and the two that share its layout: MAE and DeiT."""

from typing import ClassVar

from vitscale.models.config import ViTConfig
from vitscale.weights.families.hf.family import (
    IMAGENET_PIXELS,
    UNGATED,
    Family,
    in_blocks,
    projections,
    side,
)
from vitscale.weights.families.reading import (
    Settings,
    Tensors,
    renamed,
    with_class_position,
    with_fused_qkv,
    with_one_head,
)
from vitscale.weights.families.writing import (
    ANY,
    Expressible,
    with_register_positions,
    with_two_heads,
)

OUTER_NAMES = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "head": "classifier",
}
ATTENTION_NAMES = {
    "attn.q": "attention.attention.query",
    "attn.k": "attention.attention.key",
    "attn.v": "attention.attention.value",
    "attn.proj": "attention.output.dense",
}
_NORMS = {"norm1": "layernorm_before", "norm2": "layernorm_after"}
_SAVED = {**_NORMS, **ATTENTION_NAMES, "mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
_IN_MEMORY = {**_NORMS, **projections("attention"), "mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}


class PlainViT(Family):
    """transformers' ViT."""

    model_types: ClassVar[tuple[str, ...]] = ("vit",)
    classes = "ViTModel", "ViTForImageClassification"
    marker = r"embeddings\.cls_token"
    prefix = "vit."
    names: ClassVar = {
        **OUTER_NAMES,
        **in_blocks("encoder.layer", _SAVED),
        "pre_logits.fc": "pooler.dense",
    }
    names_in_memory = in_blocks("layers", _IN_MEMORY)
    defaults: ClassVar = {"hidden_act": "gelu", "layer_norm_eps": 1e-12}
    processor: ClassVar[Settings] = {}

    def architecture(self, config: Settings) -> Settings:
        if config.get("pooler_act", "tanh") != "tanh":
            raise ValueError(f"its pooler_act is {config['pooler_act']}")
        # Google's weights were fine-tuned to other resolutions in the paper's way.
        papers = {"interpolation": "bilinear"} if type(self) is PlainViT else {}
        return super().architecture(config) | papers

    def expressible(self, shape: ViTConfig) -> Expressible:
        return {"activation": UNGATED, "norm_eps": ANY, "pre_logits": [False, not shape.classes]}


class MAE(PlainViT):
    """transformers' MAE. Its encoder is a plain ViT, and is exported as one."""

    model_types = ("vit_mae",)
    marker = r"decoder\.decoder_embed"
    processor = IMAGENET_PIXELS


def mae_decoder(tensors: Tensors, config: Settings) -> tuple[Tensors, Settings]:
    """The decoder's tensors with our names, and the objective's settings. Or nothing of either."""
    if config.get("model_type") != "vit_mae" or "decoder.mask_token" not in tensors:
        return {}, {}
    names = {"embed": "embed", "pos_embed": "pos_embed", "norm": "norm", "pixels": "pred"}
    # transformers 5 saves them under a third set of names.
    spellings = ("layers", _SAVED), ("layers", _IN_MEMORY), ("encoder.layer", _SAVED)
    blocks = [pair for each in spellings for pair in in_blocks(*each).items()]
    table = {f"decoder.decoder_{theirs}": ours for ours, theirs in (*names.items(), *blocks)}
    table["decoder.mask_token"] = "mask_token"
    decoder = {renamed(n, table): t for n, t in tensors.items() if n.startswith("decoder.")}
    return with_fused_qkv(decoder), {
        "name": "mae",
        "decoder_width": config.get("decoder_hidden_size", 512),
        "decoder_depth": config.get("decoder_num_hidden_layers", 8),
        "decoder_heads": config.get("decoder_num_attention_heads", 16),
        "decoder_mlp": config.get("decoder_intermediate_size", 2048),
        "normalise": config.get("norm_pix_loss", False),
    }


class DeiT(PlainViT):
    """transformers' DeiT. Its distillation token is our first register."""

    model_types = ("deit",)
    classes = "DeiTModel", "DeiTForImageClassification"
    marker = r"embeddings\.distillation_token"
    prefix = "deit."
    names: ClassVar = {
        **PlainViT.names,
        "reg_token": "embeddings.distillation_token",
        "head_cls": "cls_classifier",
        "head_dist": "distillation_classifier",
    }
    processor: ClassVar = {
        "size": side(256),
        "do_center_crop": True,
        "crop_size": side(224),
        "resample": 3,
    }

    def imported(self, tensors: Tensors) -> tuple[Tensors, Settings]:
        tensors = with_class_position(tensors, patches_only=False)
        if "head_dist.weight" not in tensors:
            return tensors, {}
        tensors = {name.replace("head_cls.", "head."): t for name, t in tensors.items()}
        return with_one_head(tensors), {"pool": "distilled"}

    def expressible(self, shape: ViTConfig) -> Expressible:
        pools = ["token"] if shape.pre_logits else ["token", "distilled"]
        return {**super().expressible(shape), "registers": [1], "pool": pools}

    def exported(self, shape: ViTConfig, tensors: Tensors) -> tuple[Tensors, Settings]:
        tensors, settings = super().exported(shape, tensors)
        tensors = with_register_positions(shape, tensors)
        if shape.pool == "distilled" and shape.classes:
            tensors = {
                n.replace("head.", "head_cls."): t for n, t in with_two_heads(tensors).items()
            }
            settings["architectures"] = ["DeiTForImageClassificationWithTeacher"]
        return tensors, settings
