"""Turning RAEv2's indirect and redundant `params` into the constructors' own arguments."""

import json
from pathlib import Path
from typing import Any

from dreamloom.config.layers import Layer
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError

DECODER_KEYS = {
    "decoder_hidden_size": "decoder_width",
    "decoder_num_hidden_layers": "decoder_depth",
    "decoder_num_attention_heads": "decoder_heads",
    "decoder_intermediate_size": "decoder_mlp_width",
}
PUBLISHED_DECODERS = {
    "vit_mae-base": (512, 8, 16, 2048),
    "ViTB": (768, 12, 12, 3072),
    "ViTL": (1024, 24, 16, 4096),
    "ViTSO": (1152, 28, 16, 4096),
    "ViTXL": (1152, 28, 16, 4096),
}
FIXED_IN_DECODER = {"hidden_act": "gelu", "qkv_bias": True, "layer_norm_eps": 1e-12}


def translate_params(config: Config) -> None:
    if config.stage_1.target == "rae" and (path := config.stage_1.params.pop("decoder_config_path", None)):
        config.stage_1.params.update(decoder_sizes(str(path)))
    params = config.stage_2.params
    if config.stage_2.target == "transformer" and params.pop("patch_size", 1) not in (1, [1, 1]):
        raise UserError("stage_2.params.patch_size must be 1: the transformer has one token for each latent token.")
    if config.stage_2.target in ("transformer", "ddt"):
        stated: Layer = {name: params.pop(name) for name in ("in_channels", "input_size") if name in params}
        if len(stated) == 2 and config.misc.latent_size is None:
            config.misc.latent_size = (stated["in_channels"], stated["input_size"], stated["input_size"])
        for name, size in zip(("in_channels", "input_size"), config.misc.latent_size or (), strict=False):
            if stated.get(name, size) != size:
                raise UserError(f"stage_2.params.{name} is {stated[name]}, but misc.latent_size says {size}.")


def decoder_sizes(name: str) -> dict[str, Any]:
    """Return the `params` for a `decoder_config_path`. A missing folder with a published name has those sizes."""
    path, key = Path(name).expanduser(), f"stage_1.params.decoder_config_path ({name})"
    if not path.exists() and path.name in PUBLISHED_DECODERS:
        return dict(zip(DECODER_KEYS.values(), PUBLISHED_DECODERS[path.name], strict=True))
    try:
        stated = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
        for fixed, value in FIXED_IN_DECODER.items():
            if stated.get(fixed, value) != value:
                raise UserError(f"{key} asks for another {fixed} than {value}, which would change the model.")
        return {ours: stated[theirs] for theirs, ours in DECODER_KEYS.items()}
    except (OSError, ValueError, KeyError, AttributeError):
        raise UserError(f"{key} must be a folder with a config.json that has {', '.join(DECODER_KEYS)}.") from None
