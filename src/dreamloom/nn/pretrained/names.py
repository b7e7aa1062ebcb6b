"""RAEv2's encoder names, such as `dinov3mls-vit-l16[layers=11.13.15]`."""

import re
from typing import NamedTuple

from dreamloom.core.errors import UserError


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
