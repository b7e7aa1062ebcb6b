"""Converting RAEv2's state dicts to those of `VitDecoder` and `DecoupledTransformer`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.weights import require_tensors

logger = logging.getLogger(__name__)

_DECODER_NAMES = {
    "decoder_embed": "embed",
    "trainable_cls_token": "first_token",
    "decoder_layers": "blocks",
    "decoder_norm": "norm",
    "decoder_pred": "output",
    "layernorm_before": "attention_norm",
    "layernorm_after": "mlp_norm",
    "attention.output.dense": "attention.out",
    "intermediate.dense": "up",
    "output.dense": "down",
}
_DDT_NAMES = {
    "s_embedder.proj.": "embed.",
    "x_embedder.proj.": "head_embed.",
    "s_projector.": "to_head.",
    "repa_projector.": "aligned.",
    "base_final_layer.": "early.",
    "final_layer.": "output.",
    "t_embedder.": "time.",
    "ctx_embedder.embedding_table.weight": "condition.table",
    "ctx_embedder.proj.": "condition.embed.",
    "ctx_embedder.context_patch_embed.": "condition.frames.",
    "ctx_embedder.action_proj.": "condition.move.",
    "ctx_embedder.action_tokens": "condition.offsets",
    "ctx_embedder.time_emb.": "condition.duration.",
    "ctx_embedder.": "condition.",
    "learnable_tokens": "offsets",
    "W": "frequencies",
    "mlp.0.": "up.",
    "mlp.2.": "down.",
    "adaln_modulation.1.": "modulation.",
    "norm1.": "attention_norm.",
    "norm2.": "mlp_norm.",
    "attn.proj.": "attention.out.",
    "w1.": "gate.",
    "w2.": "up.",
    "w3.": "down.",
}


def convert_decoder(weights: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Return a decoder's weights under our names. Its fixed positions equal ours, and are dropped."""
    converted = _renamed(weights, _DECODER_NAMES, source)
    converted.pop("decoder_pos_embed", None)
    for name in [name for name in converted if ".attention.attention.query." in name]:
        parts = [converted.pop(name.replace("query", part), torch.zeros(0)) for part in ("query", "key", "value")]
        converted[name.replace("attention.query", "qkv")] = torch.cat(parts)
    return converted


def is_ddt(weights: Mapping[str, Tensor]) -> bool:
    return "s_embedder.proj.weight" in weights


def convert_ddt(weights: Mapping[str, Tensor], model: Any, source: str) -> dict[str, Tensor]:
    """Return the weights under `model`'s names. The RoPE tables, and outputs that `model` lacks, are dropped."""
    unused = tuple(f"{name}." for name in ("early", "aligned") if getattr(model, name) is None)
    renamed, trunk = {}, len(model.trunk)
    for name, value in _renamed(weights, _DDT_NAMES, source).items():
        if block := re.fullmatch(r"blocks\.(\d{1,9})\.(.*)", name):
            index = int(block[1])
            name = f"trunk.{index}.{block[2]}" if index < trunk else f"head.{index - trunk}.{block[2]}"
        if not name.startswith(("enc_rope.", "dec_rope.", *unused)):
            renamed[name] = value.flatten(1) if value.ndim == 4 else value  # Patch embeddings are convolutions.
    if model.early is None and "base_final_layer.linear.weight" in weights:
        logger.warning("%s has an early output, which is dropped without stage_2.params.base_model_depth.", source)
    for name, module in model.named_modules():
        if name.endswith(".attention"):
            block_name = name.removesuffix(".attention")
            try:
                _fuse_attention(renamed, block_name, module.heads)
            except (KeyError, RuntimeError, IndexError):
                raise UserError(
                    f"{source} does not fit the model that the config describes: the attention of {block_name} is "
                    "missing or of another shape. Check stage_2.params.depth, hidden_size and num_heads."
                ) from None
    return renamed


def _renamed(weights: Mapping[str, Tensor], names: Mapping[str, str], source: str) -> dict[str, Tensor]:
    """Replace `names` in order, at the start of a weight's name or after a dot."""
    require_tensors(weights, source)
    for theirs, ours in names.items():
        weights = {f".{name}".replace(f".{theirs}", f".{ours}")[1:]: value for name, value in weights.items()}
    return dict(weights)


def _fuse_attention(weights: dict[str, Tensor], block: str, heads: int) -> None:
    """Replace a block's separate query, key and value layers with one, and reorder its channels for our RoPE.

    RAEv2 rotates neighbouring channels, by row in a head's first half. We rotate channel i with i + C/2, by column
    first. Queries and keys get the same permutation, which leaves their products unchanged.
    """

    def reordered(values: Tensor, heads: int) -> Tensor:
        by_axis = values.unflatten(0, (heads, 2, -1, 2))  # head, row or column, frequency, member of the pair
        return by_axis.flip(1).movedim(3, 1).flatten(0, 3)

    for kind in ("weight", "bias"):
        query, key, value = (weights.pop(f"{block}.attn.{part}.{kind}") for part in "qkv")
        weights[f"{block}.attention.qkv.{kind}"] = torch.cat([reordered(query, heads), reordered(key, heads), value])
    gains = [reordered(weights.pop(f"{block}.attn.{part}_norm.weight"), 1) for part in "qk"]
    weights[f"{block}.attention.qk_gain"] = torch.stack(gains)[:, None]
