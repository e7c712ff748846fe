"""Google's .npz checkpoints of ViTs and hybrids, in."""

import re

from vitscale.data.preprocessing import Preprocessing
from vitscale.weights.families.reading import Reading, Tensors, renamed, with_fused_qkv

_BLOCK = "Transformer.encoderblock_{}."
_GOOGLE = {
    "cls_token": "cls",
    "pos_embed": "Transformer.posembed_input.pos_embedding",
    "patch_embed.proj": "embedding",
    "blocks.{}.norm1": _BLOCK + "LayerNorm_0",
    "blocks.{}.attn.q": _BLOCK + "MultiHeadDotProductAttention_1.query",
    "blocks.{}.attn.k": _BLOCK + "MultiHeadDotProductAttention_1.key",
    "blocks.{}.attn.v": _BLOCK + "MultiHeadDotProductAttention_1.value",
    "blocks.{}.attn.proj": _BLOCK + "MultiHeadDotProductAttention_1.out",
    "blocks.{}.norm2": _BLOCK + "LayerNorm_2",
    "blocks.{}.mlp.fc1": _BLOCK + "MlpBlock_3.Dense_0",
    "blocks.{}.mlp.fc2": _BLOCK + "MlpBlock_3.Dense_1",
    "norm": "Transformer.encoder_norm",
    "pre_logits.fc": "pre_logits",
    "head": "head",
    "patch_embed.backbone.stem.conv": "conv_root",
    "patch_embed.backbone.stem.norm": "gn_root",
}


def of_google(arrays: Tensors) -> Reading:
    query = arrays["Transformer/encoderblock_0/MultiHeadDotProductAttention_1/query/kernel"]
    return Reading(from_google(arrays), {"heads": query.shape[1]}, Preprocessing())


def from_google(arrays: Tensors) -> Tensors:
    """Flax keeps a kernel's inputs first, and gives attention's heads an axis of their own."""
    table = {theirs: ours for ours, theirs in _GOOGLE.items()}
    tensors = {}
    for path, array in arrays.items():
        name = re.sub(r"\.(kernel|scale)$", ".weight", path.replace("/", "."))
        name = renamed(_unit_renamed(name), table)
        if re.search(r"attn\.[qkv]\.", name):
            array = array.flatten(-2)
        elif name.endswith("attn.proj.weight"):
            array = array.flatten(0, 1)
        elif re.search(r"backbone.*norm", name):
            array = array.flatten()  # The published files have (1, 1, 1, channels).
        if path.endswith("/kernel"):
            array = array.permute(3, 2, 0, 1) if array.ndim == 4 else array.mT
        tensors[name] = array
    return with_fused_qkv(tensors)


def _unit_renamed(name: str) -> str:
    """A layer of a hybrid's ResNet, whose stages and units Google counts from 1."""
    match = re.fullmatch(r"block(\d+)\.unit(\d+)\.(conv|gn)(\d|_proj)(\.\w+)", name)
    if not match:
        return name
    layer = "conv" if match[3] == "conv" else "norm"
    layer = f"downsample.{layer}" if match[4] == "_proj" else layer + match[4]
    stage, unit = int(match[1]) - 1, int(match[2]) - 1
    return f"patch_embed.backbone.stages.{stage}.blocks.{unit}.{layer}{match[5]}"
