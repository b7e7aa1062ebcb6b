"""DIAMOND's world model: its state, one imagined step, and its losses."""

from collections.abc import Mapping
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Bounds, Length, Parts, Positive, Weight
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import (
    LATENT,
    Batch,
    Metrics,
    ModelInfo,
    Observation,
    Prediction,
    Start,
    State,
    WorldModel,
    rows_where,
)
from dreamloom.core.spec import Spec
from dreamloom.models.diamond.denoiser import Denoiser, Noise
from dreamloom.models.diamond.latent import PixelLayout
from dreamloom.models.diamond.outcomes import OutcomeModel, Signs
from dreamloom.models.diamond.released import ACTOR, load_part
from dreamloom.nn.blocks import RunningMoments, masked_mean

MOMENTS_RATE = 0.002


class DiamondWorldModel(WorldModel, nn.Module):
    """Samples each frame from the last `context` frames and actions, and then predicts the reward from the frames.

    The state holds those observations as `PixelLayout` flattens them, the actions between them, their mask, and the
    memory of the outcome model. The default sizes are those of the released agents.

    Args:
        context: The frames and actions that the denoiser reads.
        channels: The width of each level of the U-Net.
        depth: The blocks of each level.
        condition: The width of the embedded noise level and actions.
        patch: The side, in pixels, of a cell of the first level.
        copies: Lets the denoiser copy or move pixels of the last frame, and adds losses on that motion and on contrast.
        offset_noise: The noise that all pixels of a channel share.
        log_sigma_mean: The mean of ln σ in training.
        sigmas: The sampler's first and last noise level.
        start_noise: The standard deviation of the noise from which the sampler starts.
        denoised_steps: The frames of a training sequence that are denoised, each from the estimates of those before.
        outcome_channels: The width of each level of the network for rewards and endings.
        outcome_patch: The side, in pixels, of a cell of that network's first level.
        outcome_width: The width of its LSTM.
        outcome_steps: The transitions of a sequence on which it trains.
        reward_signs: Predicts only a reward's sign, as DIAMOND does. The recipes set it for Atari.
    """

    trains_encoder = reads_image_size = True
    latent_format = "diamond"

    def __init__(
        self,
        spec: Spec,
        image_size: int,
        denoising_steps: int,
        context: Length = 4,
        channels: tuple[Length, ...] = (64, 64, 64, 64),
        depth: Parts = 2,
        condition: Length = 256,
        patch: Parts = 1,
        copies: bool = False,
        offset_noise: Weight = 0.3,
        log_sigma_mean: Annotated[float, Bounds("between -6 and 3", -6, 3)] = -0.4,
        sigmas: tuple[Positive, Positive] = (5.0, 0.002),
        start_noise: Weight = 1.0,
        denoised_steps: Length = 2,
        outcome_channels: tuple[Length, ...] = (32, 32, 32, 32),
        outcome_patch: Parts = 1,
        outcome_width: Length = 512,
        outcome_steps: Length = 18,
        reward_signs: bool = False,
    ) -> None:
        super().__init__()
        if not (channels and outcome_channels):
            raise UserError("stage_2.params.channels and outcome_channels must each have at least one entry.")
        self.action, self.layout = spec.action, PixelLayout(spec, image_size)
        self.denoised_frames, self.outcome_steps = context + denoised_steps, outcome_steps
        self.moments = RunningMoments((self.layout.vector_size,), MOMENTS_RATE, shared_floor=False)
        self.controls = max(spec.action.width + self.layout.vector_size, 1)
        noise, colours = Noise(offset_noise, log_sigma_mean, sigmas, start_noise), self.layout.colours
        self.denoiser = Denoiser(
            colours, self.controls, context, channels, depth, condition, patch, copies, noise, denoising_steps
        )
        half = max(condition // 2, 1)
        self.outcomes = OutcomeModel(
            self.layout, self.controls, outcome_channels, depth, half, outcome_patch, outcome_width, reward_signs
        )
        self.info = ModelInfo(
            context=context,
            sequence_length=max(self.denoised_frames, outcome_steps + 1),
            feature_shape=(1, self.layout.size),
            trains_encoder=True,
            noise_shape=self.layout.frame_shape,
            reads_scene=True,
            flow=self.denoiser,
            starts_at_zero=True,
            large=True,
        )

    def load_ckpt(self, weights: Mapping[str, Tensor], source: str) -> None:
        if ACTOR in weights and not isinstance(self.outcomes.rewards, Signs):
            raise UserError(f"{source} predicts the signs of rewards. Set stage_2.params.reward_signs=true.")
        load_part(self, weights, source, self.action.width, "denoiser", "rew_end_model")

    def initial_state(self, batch: int, scene: State) -> State:
        context, width = self.info.context, self.action.width
        return {
            "latents": torch.zeros(batch, context, self.layout.size),
            "actions": torch.zeros(batch, context - 1, width),
            "mask": torch.zeros(batch, context),
            "memory": torch.zeros(batch, 2, self.outcomes.lstm.hidden_size),
            "unknown_actions": (~scene["acted"]).float() if "acted" in scene else torch.zeros(batch, width),
        }

    def start(self, context: Batch) -> State:
        frames, vectors, controls = self._sequences(context)
        state = {name: each.to(frames) for name, each in self.initial_state(len(frames), context.scene).items()}
        if self.info.context > 1:
            state["memory"] = self.outcomes(frames, controls).memory
        latents = self.layout.join(frames, vectors)
        return state | {"latents": latents, "actions": context.actions, "mask": context.mask.to(frames)}

    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        """Add a real frame. The outcome model's memory starts anew, so that acting runs none of the networks."""
        frames, vectors = self.layout.read(observation)
        latent = self.layout.join(frames, self.moments(vectors))
        return _shifted(state, latent, previous_action, torch.zeros_like(state["memory"]))

    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        frames, vectors = self.layout.split(state["latents"])
        actions = torch.cat([state["actions"], action[:, None]], 1)
        controls = self._controls(actions, vectors, state["mask"] > 0, state["unknown_actions"] == 0)
        frame = self.denoiser.sample(torch.randn_like(frames[:, 0]) if noise is None else noise, frames, controls)
        outcomes = self.outcomes(torch.stack([frames[:, -1], frame], 1), controls[:, -1:], state["memory"])
        state = _shifted(
            state, self.layout.join(frame, vectors[:, -1] + outcomes.change[:, 0]), action, outcomes.memory
        )
        reward = (self.outcomes.rewards.sample if sample_reward else self.outcomes.rewards.mean)(outcomes.reward[:, 0])
        return Prediction(self.features(state), reward, outcomes.termination[:, 0].sigmoid()), state

    def features(self, state: State) -> Tensor:
        return state["latents"][:, -1:]

    def history(self, state: State) -> Start:
        return Start({LATENT: state["latents"][:, :, None]}, state["mask"] > 0)

    def decode(self, state: State) -> Observation:
        frames, vectors = self.layout.split(state["latents"][:, -1])
        return self.layout.observation(frames, self.moments.restore(vectors))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Train the denoiser and the outcome model, each on as many of the sequences' last frames as it needs."""
        frames, vectors, controls = self._sequences(batch, self.training)
        count, steps = self.denoised_frames, self.outcome_steps
        terms = {"denoising": self.denoiser.loss(frames[:, -count:], controls[:, 1 - count :], batch.mask[:, -count:])}
        outcomes = self.outcomes(frames[:, -steps - 1 :], controls[:, -steps:])
        taken = batch.mask[:, -steps - 1 : -1]
        rewarded = taken & batch.scene["rewarded"][:, None]
        rewards, ends = batch.rewards[:, -steps:] * rewarded, batch.terminated[:, -steps:].to(frames)
        terms["reward"] = masked_mean(self.outcomes.rewards.loss(outcomes.reward, rewards), rewarded)
        errors = F.binary_cross_entropy_with_logits(outcomes.termination, ends, reduction="none")
        terms["termination"] = masked_mean(errors, taken)
        if self.layout.vector_size:
            terms["vectors"] = masked_mean((outcomes.change - vectors.diff(dim=1)[:, -steps:]).square().mean(2), taken)
        return torch.stack(list(terms.values())).sum(), terms

    def _sequences(self, batch: Batch, update: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Return a batch's frames, standardised vectors and controls. Frames from before the episode are grey."""
        assert batch.observations is not None
        frames, vectors = self.layout.read(batch.observations)
        if update and self.layout.vector_size:
            self.moments.update(vectors[:, -1])
        frames, vectors = (rows_where(batch.mask, x, x.new_zeros(())) for x in (frames, self.moments(vectors)))
        return frames, vectors, self._controls(batch.actions, vectors[:, :-1], batch.mask[:, :-1], batch.scene["acted"])

    def _controls(self, actions: Tensor, vectors: Tensor, mask: Tensor, known: Tensor) -> Tensor:
        """Join actions and vectors [B, T, D]. As in DIAMOND, a discrete action before the episode is the first one."""
        if self.action.classes:
            actions = rows_where(mask, actions, torch.eye(1, self.action.width, device=actions.device))
        controls = torch.cat([actions * known[:, None], vectors], 2)
        return F.pad(controls, (0, self.controls - controls.shape[2]))


def _shifted(state: State, latent: Tensor, action: Tensor, memory: Tensor) -> State:
    """Return the state after `action` has led to `latent`."""
    return state | {
        "latents": torch.cat([state["latents"][:, 1:], latent[:, None]], 1),
        "actions": torch.cat([state["actions"], action[:, None]], 1)[:, 1:],
        "mask": F.pad(state["mask"][:, 1:], (0, 1), value=1.0),
        "memory": memory,
    }
