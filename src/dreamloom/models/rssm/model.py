"""The world model `rssm`: its state, one observed or imagined step, and its loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Length, Weight
from dreamloom.core.interfaces import Batch, Metrics, ModelInfo, Observation, Prediction, State, Streams, WorldModel
from dreamloom.core.spec import Spec
from dreamloom.models.rssm.dynamics import GROUPS, Dynamics, Linears, probabilities
from dreamloom.models.rssm.layers import SIZES, Size, Widths
from dreamloom.models.rssm.observations import Observations, Targets
from dreamloom.nn.blocks import masked_mean, normal_cdf
from dreamloom.nn.outcomes import RewardTerminationHead

CONTEXT = 8  # frames of burn-in before a prediction
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class Rssm(WorldModel, nn.Module):
    """The state is a GRU's output h and 32 one-hot categorical latents z. The features are both together.

    Args:
        size: The rough number of parameters of the model and the policy. It sets the defaults of the next four.
        width: The width of the hidden layers.
        recurrent: The width of the GRU.
        classes: The classes of each latent.
        channels: The channels of the first convolution.
        length: The frames in a training sequence.
        change_weight: The most extra weight that a pixel gets for having changed since the last frame.
        representation_weight: The weight of the KL term that pulls the posterior toward the prior.
        free_nats: The divergence below which neither KL term has a gradient.
    """

    trains_encoder = reads_image_size = True

    def __init__(
        self,
        spec: Spec,
        image_size: int,
        size: Size = "15m",
        width: Length | None = None,
        recurrent: Length | None = None,
        classes: Length | None = None,
        channels: Length | None = None,
        length: Length = 32,
        change_weight: Weight = 10.0,
        representation_weight: Weight = 0.1,
        free_nats: Weight = 1.0,
    ) -> None:
        super().__init__()
        given = zip((width, recurrent, classes, channels), SIZES[size], strict=True)
        widths = Widths(*(own or named for own, named in given))
        self.spec, self.sizes = spec, {"h": widths.recurrent, "z": GROUPS * widths.classes}
        self.change_weight, self.representation_weight, self.free_nats = change_weight, representation_weight, free_nats
        features = sum(self.sizes.values())
        self.observations = Observations(spec, image_size, widths, features)
        self.dynamics = Dynamics(spec.action.width, widths)
        self.outcome = RewardTerminationHead(features, widths.hidden)
        self.info = ModelInfo(
            context=CONTEXT,
            sequence_length=max(length, 2),
            feature_shape=(1, features),
            trains_encoder=True,
            noise_shape=(GROUPS,),
            starts_at_zero=True,
            capturable=True,
            filters=True,
        )

    def initial_state(self, batch: int, scene: State) -> State:
        return {name: torch.zeros(batch, size) for name, size in self.sizes.items()}

    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        """Sample z while training, and otherwise take the posterior's mode, so that a policy can be deterministic."""
        embedding, h, dynamics = self.observations.encode(observation)[0], state["h"], self.dynamics
        uniform = torch.rand(len(h), GROUPS, device=h.device) if self.training else None
        addends = dynamics.addends(previous_action, embedding)
        h, z, *_ = dynamics.observe(Linears(*dynamics.weights), addends, h, state["z"], uniform)
        return {"h": h, "z": z}

    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        state = self.transition(Linears(*self.dynamics.weights), state, action, noise)
        features = self.features(state)
        return Prediction(features, *self.outcomes(features[:, 0], sample_reward)), state

    def features(self, state: State) -> Tensor:
        return torch.cat([state["h"], state["z"]], 1)[:, None]

    def decode(self, state: State) -> Observation:
        return self.observations.decode(self.features(state)[:, 0])

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Train on padded sequences from the initial state, for algorithms other than `dreamer`."""
        assert batch.observations is not None
        first = ~F.pad(batch.mask[:, :-1], (1, 0)).T
        rewards, terminated = (F.pad(each, (1, 0)).T for each in (batch.rewards, batch.terminated))
        state = {name: each.to(first.device) for name, each in self.initial_state(len(batch.mask), {}).items()}
        observations = {key: value.transpose(0, 1) for key, value in batch.observations.items()}
        actions = F.pad(batch.actions, (0, 0, 1, 0)).transpose(0, 1)
        return self.stream_loss(Streams(observations, actions, rewards, terminated, first, ~first, state))[:2]

    # What the algorithm `dreamer` needs beyond `WorldModel`

    def transition_weights(self, dtype: torch.dtype) -> Linears:
        """Return the first argument of `transition`, for a rollout without gradients."""
        return self.dynamics.detached(dtype)

    def transition(self, weights: Linears, state: State, action: Tensor, noise: Tensor | None = None) -> State:
        """Return the next imagined state, without its reward."""
        h = state["h"]
        uniform = torch.rand(len(h), GROUPS, device=h.device) if noise is None else normal_cdf(noise)
        return dict(zip("hz", self.dynamics.predict(weights, h, state["z"], action, uniform), strict=True))

    def outcomes(self, features: Tensor, sample_reward: bool = False) -> tuple[Tensor, Tensor]:
        """Return the reward on arriving at the features [B, D], and the probability that the episode ends there."""
        return self.outcome.predict(features, sample_reward)

    def allowed(self, features: Tensor) -> Tensor | None:
        """Return the predicted action mask, if the environment has one."""
        return self.spec.allowed(self.observations.decode(features, cameras=False)) if self.spec.mask_key else None

    def stream_loss(self, streams: Streams, compiled: Compile = lambda part: part) -> tuple[Tensor, Metrics, State]:
        """Return the loss, its terms, and the posterior states [T, B, ...].

        `compiled` may wrap the three parts that take the time. Compiling the unrolled sequence would take minutes.
        """
        shape, dynamics = streams.first.shape, self.dynamics
        frames = {key: value.flatten(0, 1) for key, value in streams.observations.items()}
        embeddings, targets = compiled(self.observations.encode)(frames, self.training)
        h, z, posterior = dynamics.observe_sequence(
            compiled(dynamics.restart_and_observe),
            streams.state["h"],
            streams.state["z"],
            streams.actions,
            embeddings.unflatten(0, shape),
            streams.first,
        )
        loss, metrics = compiled(self._losses)(streams, frames, targets, h, z, posterior)
        return loss, metrics, {"h": h, "z": z}

    def _losses(
        self, streams: Streams, frames: Observation, targets: Targets, h: Tensor, z: Tensor, posterior: Tensor
    ) -> tuple[Tensor, Metrics]:
        """Return the prediction losses + max(KL(sg(q) ‖ p), 1) + 0.1 · max(KL(q ‖ sg(p)), 1), in nats a frame."""
        features, prior = torch.cat([h, z], 2).flatten(0, 1), probabilities(self.dynamics.prior(h))

        def divergence(q: Tensor, p: Tensor) -> Tensor:
            return (q * (q / p).log()).sum((2, 3)).clamp(min=self.free_nats).mean()

        errors = self.observations.errors(features, frames, targets, h.shape[1], self.change_weight)
        terms = {name: values.mean() for name, values in errors.items()}
        rewards, ends = self.outcome.errors(features, streams.rewards.flatten(), streams.terminated.flatten())
        terms["reward"], terms["termination"] = masked_mean(rewards, streams.rewarded.flatten()), ends.mean()
        terms["dynamics"] = divergence(posterior.detach(), prior)
        total = torch.stack(list(terms.values())).sum()
        return total + self.representation_weight * divergence(posterior, prior.detach()), terms
