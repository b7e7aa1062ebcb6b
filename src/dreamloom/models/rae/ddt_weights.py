"""Converting the state dict of an RAEv2 transformer to that of `DecoupledTransformer`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.weights import require_tensors

logger = logging.getLogger(__name__)

_NAMES = {  # Replaced in this order, at the start of a name or after a dot.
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


def is_raev2(weights: Mapping[str, Tensor]) -> bool:
    return "s_embedder.proj.weight" in weights


def from_raev2(weights: Mapping[str, Tensor], model: Any, source: str) -> dict[str, Tensor]:
    """Return the weights under `model`'s names. The RoPE tables, and outputs that `model` lacks, are dropped."""
    require_tensors(weights, source)
    unused = tuple(f"{name}." for name in ("early", "aligned") if getattr(model, name) is None)
    renamed, trunk = {}, len(model.trunk)
    for name, value in weights.items():
        for theirs, ours in _NAMES.items():
            name = f".{name}".replace(f".{theirs}", f".{ours}")[1:]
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
