"""The interface that real and imagined environments share."""

from typing import NamedTuple, Protocol

from torch import Tensor

Observation = dict[str, Tensor]
Metrics = dict[str, Tensor]

LATENT = "@latent"
"""The key under which an observation carries its latent, [B, N, C]."""


def real_key(key: str) -> str:
    """Return the key of a field's mask, which is false for padding and for an absent field. The mask is optional."""
    return f"@real/{key}"


def without_padding(observation: Observation, key: str) -> Tensor:
    """Return the field with its masked values set to zero, so that no result depends on them."""
    mask = observation.get(real_key(key))
    return observation[key] if mask is None else observation[key].where(mask, 0)


class Start(NamedTuple):
    """The result of `reset`: T frames for each row. The last is current, and the others burn in the policy."""

    frames: Observation  # [B, T, ...]
    mask: Tensor  # [B, T], false for frames from before the episode began


class EnvStep(NamedTuple):
    """The result of one action in each row. Every tensor but the observations is [B].

    Rows reset automatically, in either of Gymnasium's modes. With same-step autoreset, `observation` begins the
    next episode and `final` holds the last observation. With next-step autoreset, the resetting step is not `valid`.
    """

    observation: Observation
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    first: Tensor  # `observation` begins an episode
    valid: Tensor  # the action was carried out
    final: Observation | None = None  # what the action led to, where that differs from `observation` in some row
    life_lost: Tensor | None = None  # in a game that counts lives

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


class BatchedEnv(Protocol):
    def reset(self) -> Start: ...

    def step(self, action: Tensor) -> EnvStep: ...


def rows_where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Like `torch.where`, with a condition on the leading dimensions."""
    return chosen.where(condition.view(*condition.shape, *[1] * (chosen.ndim - condition.ndim)), other)
