"""An action-conditioned flow model of the next latent, with reward and termination heads."""

import math

import torch
from torch import Tensor, nn

from dreamloom.config.typed import Length, Parts, PartsOrZero, Weight
from dreamloom.core.interfaces import Batch, Metrics, Prediction
from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import RunningMoments, mlp
from dreamloom.nn.flow import Flow, Network
from dreamloom.nn.outcomes import RewardTerminationHead

# Scales the action inputs, whose effect would otherwise be learnt slowly among hundreds of latent inputs.
ACTION_GAIN = 3.0

ENSEMBLE_WIDTH = 128


class MlpWorldModel(nn.Module):
    """A world model for small latents. The trunk runs once per frame, and only the head at each denoising step.

    The flow generates the standardised change of the latent. The outcome head reads the trunk and the flow's
    estimate of that change, so the reward is consistent with the sampled frame.

    Args:
        context: The frames of context.
        width: The width of the trunk.
        depth: The depth of the trunk.
        head_width: The width of the denoising head.
        head_depth: The depth of the denoising head.
        context_noise: The mean noise on the context in training, in standard deviations of the one-step change.
        outcome_weight: The weight of the reward and termination losses.
        ensemble: The size of the ensemble whose disagreement is the model's uncertainty: 0, or at least 2.
    """

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        flow: Flow,
        context: Length = 4,
        width: Length = 384,
        depth: Parts = 2,
        head_width: Length = 256,
        head_depth: Parts = 1,
        context_noise: Weight = 0.1,
        outcome_weight: Weight = 1.0,
        ensemble: PartsOrZero = 0,
    ) -> None:
        super().__init__()
        self.flow, self.context = flow, context
        self.context_noise, self.outcome_weight = context_noise, outcome_weight
        size = math.prod(latent_shape)
        self.noise_shape = (size,)
        self.change = RunningMoments((size,), rate=0.002)
        self.low = nn.Buffer(torch.full((size,), math.inf))
        self.high = nn.Buffer(torch.full((size,), -math.inf))
        inputs = context * (size + spec.action.width)
        self.trunk = mlp(inputs, width, depth)
        self.condition = nn.Linear(width, head_width)
        self.noisy_input = nn.Linear(size + 1, head_width, bias=False)
        self.head = nn.Sequential(
            nn.SiLU(inplace=True), mlp(head_width, head_width, head_depth - 1), nn.Linear(head_width, size)
        )
        self.outcome = RewardTerminationHead(width + size, max(head_width // 2, 1))
        self.ensemble = Ensemble(inputs, size, ensemble) if ensemble else None

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return the loss on the last transition of sequences of `context` + 1 frames."""
        latents = batch.latents.flatten(2)
        context, target = latents[:, :-1], latents[:, -1]
        if self.training:
            self.change.update(target - context[:, -1])
            self.low.copy_(self.low.minimum(latents.amin((0, 1))))
            self.high.copy_(self.high.maximum(latents.amax((0, 1))))
        scale = self.change.std
        if self.training and self.context_noise:
            # Noise augmentation: in a rollout the context is the model's own output, whose errors it must correct.
            level = 2 * self.context_noise * torch.rand(len(context), 1, 1, device=context.device)
            context = torch.addcmul(context, torch.randn_like(context), level * scale)
        inputs, true_change = self._inputs(context, batch.actions, scale), (target - context[:, -1]) / scale
        features = self.trunk(inputs)
        errors, change = self.flow.loss(self._denoiser(features), true_change)
        terms = {"flow": errors.mean()} | self.outcome.loss(torch.cat([features, change.detach()], 1), batch)
        total = terms["flow"] + self.outcome_weight * (terms["reward"] + terms["termination"])
        if self.ensemble:
            terms["ensemble"] = self.ensemble.loss(inputs, true_change)
            total = total + terms["ensemble"]
        return total, terms

    def predict(
        self, latents: Tensor, actions: Tensor, sample_reward: bool = False, noise: Tensor | None = None
    ) -> Prediction:
        """Sample the next step from `context` latents [B, T, N, C] and the action taken at each [B, T, A]."""
        context, scale = latents.flatten(2), self.change.std
        inputs = self._inputs(context, actions, scale)
        features = self.trunk(inputs)
        change = self.flow.sample(
            self._denoiser(features), torch.randn_like(context[:, -1]) if noise is None else noise
        )
        # Clamp to the training data's range plus 25% on each side, so rollouts cannot diverge. Untrained, that is 0.
        margin = (self.high - self.low) / 4
        bounds = ((self.low - margin).nan_to_num(posinf=0), (self.high + margin).nan_to_num(neginf=0))
        latent = torch.addcmul(context[:, -1], change, scale).clamp(*bounds).view_as(latents[:, -1])
        uncertainty = self.outcome.rewards.unit * self.ensemble.uncertainty(inputs) if self.ensemble else None
        return Prediction(latent, *self.outcome.predict(torch.cat([features, change], 1), sample_reward), uncertainty)

    def _inputs(self, context: Tensor, actions: Tensor, scale: Tensor) -> Tensor:
        changes = context.diff(dim=1) / scale
        return torch.cat([context[:, -1], changes.flatten(1), ACTION_GAIN * actions.flatten(1)], 1)

    def _denoiser(self, features: Tensor) -> Network:
        condition = self.condition(features)
        return lambda x_t, t: self.head(condition + self.noisy_input(torch.cat([x_t, t], 1)))


class Ensemble(nn.Module):
    """Estimates uncertainty by the disagreement of several MLPs, as in Plan2Explore (Sekar et al., 2020).

    Each predicts the mean change of the latent, so they disagree where data is missing but not on noise.
    """

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__()
        members = max(members, 2)
        self.members = nn.ModuleList(
            nn.Sequential(mlp(inputs, ENSEMBLE_WIDTH, 2), nn.Linear(ENSEMBLE_WIDTH, outputs)) for _ in range(members)
        )
        self.usual = RunningMoments((), rate=0.02)  # of the log disagreement on training data

    def loss(self, inputs: Tensor, change: Tensor) -> Tensor:
        predictions = self._predict(inputs)
        if self.training:
            self.usual.update(_log_disagreement(predictions))
        return (predictions - change).square().mean()

    def uncertainty(self, inputs: Tensor) -> Tensor:
        """Return max(0, d − mean − std), where d is the log disagreement and its moments are of the training data."""
        return (_log_disagreement(self._predict(inputs)) - self.usual.mean - self.usual.std).relu()

    def _predict(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(inputs) for member in self.members]).float()


def _log_disagreement(predictions: Tensor) -> Tensor:
    return 0.5 * ((predictions - predictions.mean(0)).square().mean((0, 2)) + 1e-12).log()
