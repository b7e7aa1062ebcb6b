"""Loading the files that DIAMOND writes: one flat state dict with its denoiser, its reward model and its policy."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from dreamloom.core.errors import UserError
from dreamloom.core.weights import load_weights, require_tensors

ACTOR = "actor_critic.actor_linear.weight"
# Patterns in DIAMOND's names and their replacements, applied in this order.
RENAMED = {
    r"^denoiser\.inner_model": "denoiser",
    r"^rew_end_model": "outcomes",
    r"\.resblocks": "",
    r"\.conv\.": ".",
    r"\.norm\.norm\.": ".norm.",
    r"noise_emb\.weight": "frequencies",
    r"act_emb(\.0)?\.weight": "embedding",
    "cond_proj": "condition",
    r"^denoiser\.conv_in": "denoiser.unet.encoder.conv_in",
    r"^denoiser\.(norm_out|conv_out)(\.norm)?": r"denoiser.unet.\1",
    "mid_blocks": "encoder.middle",
    "d_blocks": "encoder.levels",
    "u_blocks": "levels",
    r"(encoder\.)?downsamples": "encoder.down",
    "upsamples": "up",
    r"encoder\.blocks\.4": "encoder.middle",
    r"encoder\.blocks": "encoder.levels",
    "_l0$": "",
    r"^actor_critic\.encoder\.encoder\.0": "conv_in",
    **{rf"^actor_critic\.encoder\.encoder\.{2 * index + 1}": f"blocks.{index}" for index in range(4)},
    r"^actor_critic\.(lstm|actor|critic)(_linear)?": r"\1",
    r"\.f\.(\d)(\.norm)?": r".branch.\1",
    "skip_projection": "skip",
}
STATISTICS = ("moments.", "returns.")  # DIAMOND has no running statistics, so these keep their initial values.


def load_part(module: nn.Module, weights: Mapping[str, Tensor], source: str, actions: int, *parts: str) -> None:
    """Load a state dict of the module itself, or else the named `parts` of one of DIAMOND's."""
    if ACTOR in weights:
        require_tensors(weights, source)
        if (known := weights[ACTOR].shape[:1].numel()) != actions:
            raise UserError(f"{source} is for a game with {known} actions, and this has {actions}. Check env.id.")
        kept = {name: value for name, value in module.state_dict().items() if name.startswith(STATISTICS)}
        weights = kept | dict(_converted(*each) for each in weights.items() if each[0].partition(".")[0] in parts)
    load_weights(module, weights, source)


def _converted(name: str, value: Tensor) -> tuple[str, Tensor]:
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    if name.endswith("frequencies"):
        return name, value.flatten()
    return name, value.movedim(1, 3).flatten(1) if value.ndim == 4 else value  # `Conv` holds its kernel as a matrix.
