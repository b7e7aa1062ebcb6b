"""RAEv2's encoders: names such as `dinov3mls-vit-l16[layers=11.13.15]`, and DINOv3's original `.pth` files."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from dreamloom.core.errors import UserError
from dreamloom.core.weights import read_weights, require_tensors
from dreamloom.nn.pretrained.hub import fetching, load_model


class EncoderSpec(NamedTuple):
    """The sizes of a named encoder, with which a config can be checked without a download."""

    repository: str
    width: int
    depth: int
    patch: int
    layers: tuple[int, ...] = ()
    multi_layer: bool = False


_SIZES = {"s": ("small", 384, 12), "b": ("base", 768, 12), "l": ("large", 1024, 24), "g": ("giant", 1536, 40)}
_DEFAULT_LAYERS = {12: (2, 5, 8, 11), 24: (5, 11, 17, 23), 40: (10, 20, 30, 39)}
_FAMILIES = {  # The repository, the sizes that it comes in, and the side of a patch.
    "dinov2": ("facebook/dinov2-with-registers-{word}", "sblg", 14),
    "dinov3": ("facebook/dinov3-vit{letter}16-pretrain-lvd1689m", "sbl", 16),
    "siglip2": ("google/siglip2-{word}-patch16-256", "bl", 16),
    "mae": ("facebook/vit-mae-{word}", "bl", 16),
}
_DINOV3_NAMES = {  # Patterns in the original names, and their replacements in transformers.
    r"^(cls|mask)_token": r"embeddings.\1_token",
    r"^storage_tokens": "embeddings.register_tokens",
    r"^patch_embed\.proj": "embeddings.patch_embeddings",
    r"^blocks": "layer",
    r"attn\.proj": "attention.o_proj",
    r"ls(\d)\.gamma": r"layer_scale\1.lambda1",
    r"mlp\.w1": "mlp.gate_proj",
    r"mlp\.(fc1|w2)": "mlp.up_proj",
    r"mlp\.(fc2|w3)": "mlp.down_proj",
}


def parse_name(name: str, key: str) -> EncoderSpec | None:
    """Parse an RAEv2 encoder name. Returns None if `name` has another form."""
    parts = re.fullmatch(r"([a-z0-9]+?)(mls)?-vit-([a-z0-9]+)(?:\[(.*)\])?", name)
    if not parts:
        return None
    family, multi_layer, size, flags = parts[1], bool(parts[2]), parts[3], (parts[4] or "").replace(" ", "")
    repository, letters, patch = _FAMILIES.get(family, ("", "", 0))
    if size[0] not in letters or size[1:] not in ("", str(patch)):
        known = "; ".join(f"{each}-vit-{'|'.join(row[1])}" for each, row in _FAMILIES.items())
        raise UserError(f"{key}: '{name}' is not a known encoder ({known}). Give a Hugging Face name or a folder.")
    word, width, depth = _SIZES[size[0]]
    layers: tuple[int, ...] = _DEFAULT_LAYERS[depth] if multi_layer else (depth - 1,)
    for flag in filter(None, flags.split(",")):
        if flag == "woreg" and family == "dinov2":
            repository = "facebook/dinov2-{word}"
        elif multi_layer and re.fullmatch(r"layers=\d+(\.\d+)*", flag):
            layers = tuple(map(int, flag.removeprefix("layers=").split(".")))
        else:
            raise UserError(f"{key}: the flag '{flag}' of '{name}' would change the latents, and is not supported.")
    return EncoderSpec(repository.format(word=word, letter=size[0]), width, depth, patch, layers, multi_layer)


def find_dinov3(name: str, key: str, folder: str | None) -> Path | None:
    """Return the `.pth` file that `name` is, that is alone in the folder `name`, or that `folder` has for it."""
    path = Path(name)
    if size := folder and re.fullmatch(r"facebook/dinov3-(vit\w+)-pretrain-lvd1689m", name):
        files = sorted(Path(folder).expanduser().glob(f"dinov3_{size[1]}_pretrain_lvd1689m*.pth"))
    else:
        files = [path] if path.is_file() else [] if (path / "config.json").exists() else sorted(path.glob("*.pth"))
    if len(files) > 1:
        raise UserError(f"{key} could mean {' or '.join(map(str, files))}. Set it to one of these files.")
    return files[0] if files else None


def load_dinov3(path: Path, key: str) -> Any:
    """Return a `DINOv3ViTModel` with the sizes and the weights of one of DINOv3's original files."""
    weights = read_weights(path, f"{key} ({path})")
    renamed: dict[str, Any] = {}
    require_tensors(weights, f"{key} ({path})")
    if not {"rope_embed.periods", "storage_tokens", "patch_embed.proj.weight"} <= weights.keys():
        raise UserError(f"{key}: {path} is no DINOv3 ViT. Give other encoders as a folder in transformers' format.")
    with fetching(str(path), key) as transformers:
        for name, value in weights.items():
            if fused := re.fullmatch(r"blocks(\.\d+)\.attn\.qkv\.(weight|bias)", name):
                thirds = zip("qkv", (value * weights.get(f"{name}_mask", 1)).chunk(3), strict=True)
                renamed |= {f"layer{fused[1]}.attention.{part}_proj.{fused[2]}": each for part, each in thirds}
            else:
                for pattern, replacement in _DINOV3_NAMES.items():
                    name = re.sub(pattern, replacement, name)
                renamed[name] = value[None] if name == "embeddings.mask_token" else value
        periods, (width, _, patch, _) = weights["rope_embed.periods"], weights["patch_embed.proj.weight"].shape
        gated = "blocks.0.mlp.w1.weight" in weights
        config = transformers.DINOv3ViTConfig(
            patch_size=patch,
            hidden_size=width,
            intermediate_size=len(renamed["layer.0.mlp.up_proj.weight"]),
            num_hidden_layers=sum(name.endswith("attn.qkv.weight") for name in weights),
            num_attention_heads=width // (4 * len(periods)),
            num_register_tokens=weights["storage_tokens"].shape[1],
            use_gated_mlp=gated,
            hidden_act="silu" if gated else "gelu",
            **dict.fromkeys(("query_bias", "key_bias", "value_bias"), "blocks.0.attn.qkv.bias" in weights),
        )
        model = load_model(transformers.DINOv3ViTModel, None, key, config=config, state_dict=renamed)
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq"):  # DINOv3 uses the file's periods, which may be rounded.
            buffer.copy_(1 / periods.float())
    return model
