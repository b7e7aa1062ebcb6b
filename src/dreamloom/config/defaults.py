"""Which packaged defaults the recipe `control` starts from.

Its first default agent is now the recipe `control-imagination`. A request that sets a key which only that agent
reads gets those defaults, so that it keeps its meaning.
"""

import fnmatch

from dreamloom.config.layers import Layer, flatten

TARGETS = {"stage_2.target": "joint", "policy.target": "soft_actor_critic", "agent.algorithm": "off_policy"}
IMAGINATION_KEYS = (
    *(f"{section}.*" for section in ("stage_1", "transport", "sampler", "misc", "offline", "model_free")),
    *(f"agent.{key}" for key in ("autoencoder_updates", "refit_*", "return_lambda", "value_weight", "entropy_weight")),
    *(f"agent.{key}" for key in ("normalize_returns", "continuous_gradient", "uncertainty_penalty", "warmup_hold")),
    *("stage_2.params.*", "policy.params.*", "stage_2.ckpt", "policy.ckpt", "dataset.data_dir", "dataset.mix"),
)
OWN_PARAMS = {
    "stage_2": (
        *("width", "blocks", "code", "channels", "memory", "memory_size", "steps"),
        *("reconstruction_weight", "reward_weight", "temperature", "code_noise", "target_gradient", "sprites"),
    ),
    "policy": ("width", "depth", "actor_width", "actor_decay"),
}


def imagination_key(asked: Layer) -> str | None:
    """Return the first key of a request that calls for the defaults of `control-imagination`, if there is one."""
    keys = {key.removeprefix("with_cameras.").removeprefix("without_cameras."): value for key, value in flatten(asked)}
    if any(keys.get(key) == name for key, name in TARGETS.items()):
        return None
    own = {f"{section}.params.{name}" for section, names in OWN_PARAMS.items() for name in names}
    for key, value in keys.items():
        named = key in TARGETS or any(fnmatch.fnmatchcase(key, pattern) for pattern in IMAGINATION_KEYS)
        if (named and key not in own and value is not None) or (key, value) in (
            ("agent.model_free", True),
            ("inherit", False),
        ):
            return key
    return None
