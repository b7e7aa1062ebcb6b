"""Which packaged defaults the recipes `atari`, `control` and `video` start from.

The first default models of each are now another recipe. A request that sets a key which only those models read gets
their defaults, so that it keeps its meaning.
"""

import fnmatch
from collections.abc import Mapping
from typing import NamedTuple

from dreamloom.config.layers import Layer, flatten

LATENT_KEYS = (
    *(f"{section}.*" for section in ("stage_1", "transport", "sampler", "misc")),
    *("agent.autoencoder_updates", "agent.refit_*", "stage_2.params.*", "stage_2.ckpt", "policy.ckpt"),
)
IMAGINATION_KEYS = (
    *LATENT_KEYS,
    *(f"agent.{key}" for key in ("return_lambda", "value_weight", "entropy_weight", "normalize_returns")),
    *(f"agent.{key}" for key in ("continuous_gradient", "uncertainty_penalty", "warmup_hold")),
    *("offline.*", "model_free.*", "policy.params.*", "dataset.data_dir", "dataset.mix"),
)

OBJECT_KEYS = (
    *(
        f"{section}.*"
        for section in ("stage_1.params", "stage_2.params", "policy.params", "transport", "sampler", "misc")
    ),
    *(f"{section}.ckpt" for section in ("stage_1", "stage_2", "policy")),
    *(f"agent.{key}" for key in ("autoencoder_updates", "refit_updates", "normalize_returns")),
    *("agent.continuous_gradient", "agent.uncertainty_penalty", "model_free.*", "training.cuda_graphs"),
)


class Succession(NamedTuple):
    """A recipe's present models, and what selects its earlier ones."""

    earlier: str  # the recipe that has the earlier defaults
    targets: Mapping[str, str]  # the present values of the keys that name a class; a stored run is judged by the first
    params: Mapping[str, tuple[str, ...]]  # of the present classes, by section
    earlier_keys: tuple[str, ...]

    def earlier_key(self, asked: Layer) -> str | None:
        """Return the first key of a request that calls for the earlier defaults, if there is one."""
        keys = {}
        for key, value in flatten(asked):
            section, _, rest = key.partition(".")
            keys[rest if section in ("with_cameras", "without_cameras", "with_rewards") else key] = value
        if any(keys.get(key) == name for key, name in self.targets.items()):
            return None
        own = {f"{section}.params.{name}" for section, names in self.params.items() for name in names}
        for key, value in keys.items():
            named = key in self.targets or any(fnmatch.fnmatchcase(key, pattern) for pattern in self.earlier_keys)
            switched = (key, value) in (("agent.model_free", True), ("inherit", False))
            if switched or (named and key not in own and value is not None):
                return key
        return None


_ATARI = Succession(
    "atari-objects",
    {"stage_2.target": "screen", "stage_1.target": "screen", "policy.target": "sprites", "agent.algorithm": "ppo"},
    {"stage_2": ("steps", "crowd"), "policy": ("sprite_width",)},
    OBJECT_KEYS,
)
SUCCESSIONS = {
    **{f"atari{size}": _ATARI._replace(earlier=f"atari-objects{size}") for size in ("", "-full", "-gpu")},
    "control": Succession(
        "control-imagination",
        {"agent.algorithm": "off_policy", "stage_2.target": "joint", "policy.target": "soft_actor_critic"},
        {
            "stage_2": (
                *("width", "blocks", "code", "channels", "memory", "memory_size", "steps", "reconstruction_weight"),
                *("reward_weight", "temperature", "code_noise", "target_gradient", "sprites", "shift"),
            ),
            "policy": ("width", "depth", "actor_width", "actor_decay"),
        },
        IMAGINATION_KEYS,
    ),
    "video": Succession(
        "video-transformer",
        {"stage_2.target": "warp"},
        {"stage_2": ("horizon", "code", "width", "channels", "rendered_share", "foreign_share")},
        (*LATENT_KEYS, "policy.params.input"),
    ),
}
