"""The joint model's dynamics and its loss."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Bounds, Fraction, Length, LengthOrZero, Limit, Parts, PartsOrZero, Weight
from dreamloom.core.interfaces import Batch, Metrics, ModelInfo, Observation, Prediction, State, WorldModel
from dreamloom.core.spec import Spec
from dreamloom.models.joint.encoder import JointEncoder
from dreamloom.nn.blocks import RunningMoments, masked_mean, mlp, normalised, snapshot, zeroed
from dreamloom.nn.outcomes import RewardTerminationHead

MEMORY_NOISE, MEMORY_COST = 0.2, 0.003  # the std of the noise on the memory's code, and the weight of its L2 penalty


class JointWorldModel(WorldModel, nn.Module):
    """A residual MLP predicts the next latent, and its losses train the encoder, as in TD-MPC2 and DreamerV3.

    The latent is a Markov state, so `imagine` reads and writes no other entry of the state.

    Args:
        width: The width of the residual MLP.
        blocks: Its residual blocks.
        code: The size of each camera's or grid's code.
        channels: The width of the convolutions.
        memory: The frames that the memory reads. 0 turns it off.
        memory_size: The size of the memory's code.
        steps: The transitions in a training sequence.
        reconstruction_weight: The weight of the reconstruction loss.
        reward_weight: The weight of the reward loss.
        temperature: Multiplies the noise of imagined steps. 1 gives the learned spread.
        code_noise: The noise on the input codes, from which the dynamics learn to pull a rollout back toward real ones.
        target_gradient: The share of the prediction loss's gradient that reaches the next frame's code.
        sprites: The objects that are located in each camera. 0 turns that off.
        shift: The most pixels by which training moves a frame before it is encoded, so that frames are not memorised.
    """

    trains_encoder = reads_image_size = True

    def __init__(
        self,
        spec: Spec,
        image_size: int,
        width: Length = 128,
        blocks: Parts = 2,
        code: Length = 64,
        channels: Length = 32,
        memory: LengthOrZero = 32,
        memory_size: Length = 8,
        steps: Length = 4,
        reconstruction_weight: Weight = 5.0,
        reward_weight: Weight = 0.5,
        temperature: Fraction = 1.0,
        code_noise: Weight = 0.15,
        target_gradient: Fraction = 0.4,
        sprites: PartsOrZero = 6,
        shift: Annotated[int, Bounds("at least 0", 0), Limit(16)] = 0,
    ) -> None:
        super().__init__()
        self.encoder = JointEncoder(spec, image_size, code, channels, width, memory, memory_size, sprites, shift)
        self.steps, self.temperature = steps, temperature
        self.code_noise, self.target_gradient = code_noise, target_gradient
        self.weights = {"reconstruction": reconstruction_weight, "reward": reward_weight}
        size, self.continuous = self.encoder.latent_shape[1], sum(self.encoder.sizes[:3])
        self.changes = RunningMoments((self.encoder.sizes[0],), 0.002, shared_floor=False)
        self.embed = nn.Linear(size + spec.action.width, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.head = zeroed(nn.Linear(width, sum(self.encoder.sizes[:4])))
        pair = 2 * self.encoder.camera_size
        self.inverse = nn.Sequential(mlp(pair, width, 1), nn.Linear(width, spec.action.width)) if pair else None
        self.spread = zeroed(nn.Linear(width, self.continuous)) if self.continuous else None
        self.outcome = RewardTerminationHead(width + size, width)
        self.info = ModelInfo(
            context=self.encoder.context,
            sequence_length=self.encoder.context + steps,
            burn_in=self.encoder.context - 1,
            feature_shape=self.encoder.latent_shape,
            trains_encoder=True,
            from_window=_state_from_window,
            starts_at_zero=True,
            capturable=True,
            noise_shape=self.encoder.latent_shape,
            autoencoder=self.encoder,
        )

    def initial_state(self, batch: int, scene: State) -> State:
        return {"latent": torch.zeros(batch, self.encoder.latent_shape[1])} | self.encoder.initial_state(batch)

    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        latent, following = self.encoder.step(state, observation, previous_action)
        return {"latent": latent} | following

    def unroll(self, batch: Batch, count: int) -> State:
        assert batch.observations is not None
        actions = F.pad(batch.actions, (0, 0, 1, 0))
        return {"latent": self.encoder.sequence(batch.observations, actions, batch.mask, count).latents}

    def features(self, state: State) -> Tensor:
        return state["latent"][:, None]

    def decode(self, state: State) -> Observation:
        return self.encoder.decode(state["latent"])

    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        latent, encoder, count = state["latent"], self.encoder, self.continuous
        noise = torch.randn_like(latent) if noise is None else noise.flatten(1)
        hidden = self._trunk(latent, action)
        output, parts = self.head(hidden).float(), []
        if self.spread:
            change = torch.addcmul(output[:, :count], self._std(hidden), noise[:, :count], value=self.temperature)
            vectors, codes, memory = torch.addcmul(latent[:, :count], change, self._units()).split(encoder.sizes[:3], 1)
            if encoder.vectors:
                parts.append(vectors.clamp(*snapshot(encoder.vectors.bounds)))
            if encoder.learned:
                parts.append(normalised(codes.unflatten(1, (len(encoder.learned), -1))).flatten(1))
            if encoder.memory:
                parts.append(memory.clamp(-1, 1))
        if encoder.categories:
            parts.append(encoder.categories.sample(output[:, count:], noise[:, count : output.shape[1]]))
        if encoder.camera_size:
            cameras = slice(encoder.sizes[0], encoder.sizes[0] + encoder.camera_size)
            parts += [torch.cat(parts, 1)[:, cameras] - latent[:, cameras], action]
        following = torch.cat(parts, 1)
        reward, termination = self.outcome.predict(torch.cat([hidden, following], 1), sample_reward)
        return Prediction(following[:, None], reward, termination), state | {"latent": following}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return the one-step losses of each sequence's last `steps` transitions.

        The memory's code gets noise and an L2 penalty, so it stays near zero where the newest frame is enough.
        """
        assert batch.observations is not None and batch.counted is not None
        encoder, steps, count = self.encoder, self.steps, self.continuous
        actions, counted = F.pad(batch.actions, (0, 0, 1, 0)), batch.counted[:, -steps:]
        terms: dict[str, Tensor] = {}
        encoded = encoder.sequence(batch.observations, actions, batch.mask, steps + 1, update=self.training)
        vectors, codes, memory, categories, motion = encoded.latents.split(encoder.sizes, 2)
        if self.training and encoder.vectors:
            self.changes.update(vectors.diff(dim=1))
        jitter = self.code_noise * torch.randn_like(codes)
        if cameras := encoder.camera_size:
            motion = motion + F.pad(jitter[..., :cameras], (0, encoder.action_size))
        noisy_memory = memory + MEMORY_NOISE * torch.randn_like(memory)
        noisy = torch.cat([vectors, codes + jitter, noisy_memory, categories, motion], 2)
        hidden = self._trunk(noisy[:, :-1], actions[:, -steps:])
        output = self.head(hidden).float()
        if self.spread:
            now, following = torch.cat([vectors, codes + jitter, memory], 2)[:, :-1], encoded.latents[:, 1:, :count]
            target = (following.detach().lerp(following, self.target_gradient) - now) / self._units()
            errors = F.smooth_l1_loss(output[..., :count], target, reduction="none")
            means = [part.mean(2) for part in errors.split(encoder.sizes[:3], 2) if part.shape[2]]
            terms["dynamics"] = 2 * sum(means[1:], means[0])
            std, miss = self._std(hidden), (output[..., :count] - target).detach().abs()
            terms["spread"] = (std.log() + miss / std * 0.8**-1).mean(2)  # E|ε| is 0.8 for a standard normal.
        if encoder.categories:
            terms["categories"] = encoder.categories.errors(output[..., count:], categories[:, 1:])
        terms["reward"], terms["termination"] = self.outcome.errors(
            torch.cat([hidden, noisy[:, 1:]], 2), batch.rewards[:, -steps:], batch.terminated[:, -steps:]
        )
        if self.inverse:  # An inverse model, from two codes to the action, makes them keep what the agent controls.
            guess = self.inverse(torch.cat([codes[:, :-1, :cameras], codes[:, 1:, :cameras]], 2)).float()
            terms["inverse"] = 3 * (guess - actions[:, -steps:]).square().mean(2)
        if encoder.memory:
            terms["memory"] = MEMORY_COST * memory[:, 1:].square().sum(2)
        metrics = {name: masked_mean(values, counted) for name, values in terms.items()}
        if encoder.learned:
            metrics["reconstruction"] = encoder.reconstruction_error(encoded)
        if encoder.position_size:
            metrics["sprites"] = encoder.sprite_error(encoded)
        return torch.stack([value * self.weights.get(name, 1) for name, value in metrics.items()]).sum(), metrics

    def _trunk(self, latent: Tensor, action: Tensor) -> Tensor:
        hidden = F.silu(self.embed(torch.cat([latent, action], -1)))
        for block in self.blocks:
            hidden = hidden + F.silu(block(hidden))
        return hidden

    def _std(self, hidden: Tensor) -> Tensor:
        """Return the std of the prediction's error. Its loss does not reach the trunk."""
        assert self.spread is not None
        return F.softplus(self.spread(hidden.detach()).float() - 1) + 1e-3

    def _units(self) -> Tensor:
        """Return the unit in which each continuous entry's change is predicted: its std for a vector, else 1."""
        return F.pad(self.changes.std.clamp(min=1e-3), (0, self.continuous - len(self.changes.std)), value=1.0)


def _state_from_window(window: Batch) -> State:
    return {"latent": window.latents[:, -1].flatten(1)}
