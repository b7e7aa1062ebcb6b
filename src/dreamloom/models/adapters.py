"""Uniform views of autoencoders and world models whose classes, built in or a user's, have optional parts."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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
from dreamloom.nn.pretrained.vision import VisionEncoder

WINDOW = ("latents", "actions", "mask")


class EncoderInfo:
    """The optional parts of an autoencoder, which always has `latent_shape`, `encode` and `decode`. None has none."""

    def __init__(self, autoencoder: Any) -> None:
        self.layout = getattr(autoencoder, "layout", None)  # a `LatentLayout`
        self.calibrates = hasattr(autoencoder, "calibrate")  # `calibrate(sample)` takes statistics, once
        self.fits = hasattr(autoencoder, "fit")  # `fit(clips)` fits without gradients, at the start and at each refit
        self.has_loss = hasattr(autoencoder, "loss") and any(each.requires_grad for each in autoencoder.parameters())
        # The loss trains only the decoder, and `latent_key` identifies the encoder.
        self.frozen_latents = hasattr(type(autoencoder), "latent_key")
        # A world model or a policy with this attribute needs the same value.
        self.latent_format = getattr(autoencoder, "latent_format", None)
        self.traceable = getattr(autoencoder, "traceable", True)  # false if `encode` runs in NumPy, outside any graph
        self.policy_stack = getattr(autoencoder, "policy_stack", None)  # builds a frame stack for its object slots
        # `encode_compact` gives only the rows of the latent that a policy needs.
        self.compact_shape = autoencoder.compact_shape if hasattr(autoencoder, "encode_compact") else None
        encoder = getattr(autoencoder, "encoder", None)
        self.vision_encoder = encoder if isinstance(encoder, VisionEncoder) else None


def as_world_model(module: Any, autoencoder: Any, spec: Spec) -> WorldModel:
    """Return the module itself if it is a `WorldModel`, and else a `WindowModel` around it."""
    latent_shape = getattr(autoencoder, "latent_shape", ())
    return module if isinstance(module, WorldModel) else WindowModel(module, latent_shape, spec.action.width)


class WindowModel(WorldModel):
    """Adapts a module with `context`, `loss(batch)` and `predict(latents, actions)` to `WorldModel`.

    The state is the last `context` latents, the actions between them, their mask, and what `prefill` returned.
    This class is not a module, so the adapted module's weights keep their names.
    """

    def __init__(self, dynamics: Any, latent_shape: tuple[int, ...], action_width: int) -> None:
        self.dynamics, self.latent_shape, self.action_width = dynamics, latent_shape, action_width
        arguments = inspect.signature(dynamics.predict).parameters
        self._samples_rewards = "sample_reward" in arguments
        self.info = ModelInfo(
            context=dynamics.context,
            from_window=self.start,
            sequence_length=getattr(dynamics, "window", dynamics.context + 1),
            trains_every_step=hasattr(dynamics, "window"),
            noise_shape=getattr(dynamics, "noise_shape", None) if "noise" in arguments else None,
            has_uncertainty=bool(getattr(dynamics, "ensemble", None)),
            reads_scene=hasattr(dynamics, "prefill"),
            flow=getattr(dynamics, "flow", None),
        )

    def initial_state(self, batch: int, scene: State) -> State:
        return scene | {
            "latents": torch.zeros(batch, self.info.context, *self.latent_shape),
            "actions": torch.zeros(batch, self.info.context - 1, self.action_width),
            "mask": torch.zeros(batch, self.info.context, dtype=torch.bool),
        }

    def start(self, context: Batch) -> State:
        memory = self.dynamics.prefill(context) if self.info.reads_scene else {}
        return memory | {"latents": context.latents, "actions": context.actions, "mask": context.mask}

    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        latent = observation[LATENT][:, None]
        latents = rows_where(state["mask"][:, -1], torch.cat([state["latents"][:, 1:], latent], 1), latent)
        actions = torch.cat([state["actions"], previous_action[:, None]], 1)[:, 1:]
        mask = F.pad(state["mask"][:, 1:], (0, 1), value=True)
        return self.start(Batch.context(latents, actions, mask, _memory(state)))

    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        actions = torch.cat([state["actions"], action[:, None]], 1)
        options: dict[str, Any] = {} if noise is None else {"noise": noise}
        if sample_reward and self._samples_rewards:
            options["sample_reward"] = True
        memory = [_memory(state)] if self.info.reads_scene else []
        output = self.dynamics.predict(state["latents"], actions, *memory, **options)
        if not isinstance(output, Prediction):  # A user's class may return its own named tuple.
            output = Prediction(output.latent, output.reward, output.termination, getattr(output, "uncertainty", None))
        return output, (output.memory or {}) | {
            "latents": torch.cat([state["latents"][:, 1:], output.latent[:, None]], 1),
            "actions": actions[:, 1:],
            "mask": torch.cat([state["mask"][:, 1:], state["mask"][:, -1:]], 1),
        }

    def features(self, state: State) -> Tensor:
        return state["latents"][:, -1]

    def decode(self, state: State) -> Observation:
        return {LATENT: self.features(state)}

    def history(self, state: State) -> Start:
        return Start({LATENT: state["latents"]}, state["mask"])

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return self.dynamics.loss(batch)


def _memory(state: State) -> State:
    return {name: value for name, value in state.items() if name not in WINDOW}
