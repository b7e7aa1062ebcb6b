"""The interfaces between an agent's parts: environments, replay batches, world models and actors.

An action is [B, D] as `Field` describes it. A world model reads its *features*, [B, A]: one-hot codes or the vector.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

Observation = dict[str, Tensor]
Metrics = dict[str, Tensor]
State = dict[str, Tensor]
"""Recurrent state. Tensors have the batch first and fixed shapes, so that rows can be reset, repeated and compiled."""
LATENT = "@latent"
"""The key under which an observation carries its latent, [B, N, C]."""
TEXT = "@text"
"""The key under which an observation carries its instruction's embedding, [B, W], for a policy with a `text_width`."""


def real_key(key: str) -> str:
    """Return the key of a field's mask, which is false for padding and for an absent field. The mask is optional."""
    return f"@real/{key}"


def without_padding(observation: Observation, key: str) -> Tensor:
    """Return the field with its masked values set to zero, so that no result depends on them."""
    mask = observation.get(real_key(key))
    return observation[key] if mask is None else observation[key].where(mask, 0)


def rows_where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Like `torch.where`, with a condition on the leading dimensions."""
    return chosen.where(condition.view(*condition.shape, *[1] * (chosen.ndim - condition.ndim)), other)


def replace_rows(state: State, rows: Tensor, other: State) -> State:
    """Return `state` with the values of `other` where `rows` [B] is true."""
    return state | {name: rows_where(rows, value, state[name]) for name, value in other.items()}


class Start(NamedTuple):
    """The start of a rollout: T frames for each row. The last is current, and the others burn in the policy."""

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
    success: Tensor | None = None  # the step's `info["is_success"]`, once the environment has given any

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


class BatchedEnv(Protocol):
    def step(self, action: Tensor) -> EnvStep:
        """Take a step in each row. A continuous action is clipped to its range first."""


class Batch(NamedTuple):
    """Sequences of T frames and T − 1 transitions: `actions[:, t]` led from frame t to frame t + 1.

    A sequence with fewer frames is padded in front with its first frame, zero actions and a false mask.
    """

    latents: Tensor  # [B, T, N, C]; empty if they were not asked for
    actions: Tensor  # [B, T − 1, A]
    rewards: Tensor  # [B, T − 1]
    terminated: Tensor  # [B, T − 1]
    mask: Tensor  # [B, T]
    scene: State  # what is constant in each row's episode, such as its text and its cameras, if the model reads it
    observations: Observation | None = None  # [B, T, ...], on request
    counted: Tensor | None = None  # [B, T − 1], the transitions that a loss covers, for a model with `burn_in`
    full: tuple[Tensor, Tensor] | None = None  # the indices from `ModelInfo.choose_full`, and their full latents

    @classmethod
    def context(cls, latents: Tensor, actions: Tensor, mask: Tensor, scene: State) -> "Batch":
        """Return a batch to predict from, with zero rewards and no terminations."""
        zeros = torch.zeros_like(mask[:, 1:], dtype=latents.dtype)
        return cls(latents, actions, zeros, zeros > 0, mask, scene)


class Streams(NamedTuple):
    """Unpadded sequences [T, B, ...] that run on into another episode. Each entry describes the arrival at a frame."""

    observations: Observation
    actions: Tensor  # the features of the action that led to the frame, or zeros at an episode's first
    rewards: Tensor
    terminated: Tensor
    first: Tensor  # the frame begins an episode
    rewarded: Tensor  # the reward is known
    state: State  # [B, ...], the model's state before each sequence's first frame
    slots: Tensor | None = None  # where the replay buffer keeps the new states


class Prediction(NamedTuple):
    """One imagined transition."""

    latent: Tensor  # [B, N, C], the `features` of the next state
    reward: Tensor  # [B]
    termination: Tensor  # [B], a probability
    uncertainty: Tensor | None = None  # [B], in units of reward; zero where it is as low as on the training data
    memory: State | None = None  # the key-value cache of a model behind `WindowModel`


@dataclass(frozen=True)
class ModelInfo:
    """The properties of a world model that training, evaluation and export depend on."""

    context: int = 1  # frames of burn-in that `start` gets
    sequence_length: int = 2  # frames in each sequence that `loss` gets
    trains_every_step: bool = True  # false if the loss covers only the last transition of a sequence
    feature_shape: tuple[int, int] | None = None  # of `features`; None if they are the autoencoder's newest latent
    trains_encoder: bool = False  # reads raw observations, so there is no autoencoder and no latent cache
    noise_shape: tuple[int, ...] | None = None  # of one row of `imagine`'s standard normal noise, if it takes any
    has_uncertainty: bool = False
    reads_scene: bool = False  # needs `Batch.scene`
    flow: Any = None  # its `Flow`, whose number of denoising steps a player may change
    from_window: Callable[[Batch], State] | None = None  # the state, if `history` holds all that `imagine` reads
    sketches: bool = False  # `autoencoder` decodes only rough guides for `decode`, so their PSNR gets no verdict
    starts_at_zero: bool = False  # `initial_state` is all zeros, so an ONNX policy packs it into its one `state`
    capturable: bool = False  # its methods follow the rules of `core.graphs.Graphed`, so CUDA graphs are the default
    filters: bool = False  # its state closes in on the observations over several frames, so reconstructions burn in
    large: bool = False  # bfloat16 speeds up its `imagine` even for one row, so the simulator uses that
    burn_in: int | None = None  # frames at the start of each of `loss`'s sequences that only give context
    autoencoder: Any = None  # with `trains_encoder`, the submodule that has `encode` and `decode`, if any
    choose_full: Callable[[Batch], Tensor] | None = None  # picks the sequences for which `loss` needs full latents
    batch_scale: Callable[[Tensor], float] | None = None  # maps stored latents to a factor for batch sizes


class WorldModel(ABC):
    """A latent dynamics model. Inherit from this and from `torch.nn.Module`, and set `info`.

    Observations hold the autoencoder's latent under `@latent`, or with `info.trains_encoder` the raw fields.
    """

    info: ModelInfo

    @abstractmethod
    def initial_state(self, batch: int, scene: State) -> State:
        """Return the state before an episode's first observation."""

    @abstractmethod
    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        """Update the state with a real observation. The action that led to it is zero at an episode's start."""

    @abstractmethod
    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        """Predict one step. The reward is the expected one, which has less variance, unless `sample_reward` is set."""

    @abstractmethod
    def features(self, state: State) -> Tensor:
        """Return the policy's input, [B, N, C]."""

    @abstractmethod
    def decode(self, state: State) -> Observation:
        """Return the observation that the state stands for, in the form that `observe` takes."""

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return the total loss and its named terms."""

    def start(self, context: Batch) -> State:
        """Burn in on stored frames, and return the state at the last one."""
        *_, state = self._observed(context)
        return state

    def unroll(self, batch: Batch, count: int) -> State:
        """Return the states [B, count, ...] at the last `count` frames. Only `imagine`'s inputs are required."""
        states = deque(self._observed(batch), count)
        return {name: torch.stack([state[name] for state in states], 1) for name in states[0]}

    def history(self, state: State) -> Start:
        """Return the features that the state keeps of recent frames, for the burn-in of a policy's own memory."""
        features = self.features(state)[:, None]
        return Start({LATENT: features}, torch.ones_like(features[:, :, 0, 0], dtype=torch.bool))

    def _observed(self, batch: Batch) -> Iterator[State]:
        frames = (batch.observations or {}) if self.info.trains_encoder else {LATENT: batch.latents}
        actions, initial = F.pad(batch.actions, (0, 0, 1, 0)), self.initial_state(len(batch.mask), batch.scene)
        state = {name: value.to(actions.device) for name, value in initial.items()}
        for t in range(actions.shape[1]):
            observed = self.observe(state, {key: value[:, t] for key, value in frames.items()}, actions[:, t])
            state = replace_rows(state, batch.mask[:, t], observed)
            yield state


Imagine = Callable[[State, Tensor], tuple[Prediction, State]]
"""`WorldModel.imagine`, possibly compiled or with an uncertainty penalty."""


class Actor(Protocol):
    """A policy or a planner."""

    reads_model_state: bool

    def initial_state(self, batch: int) -> State: ...

    def act(self, features: Observation, model_state: State, state: State, deterministic: bool) -> tuple[Tensor, State]:
        """Return an action and the actor's next state."""
