"""The real environment beside the model, following a timeline that can be rewound."""

import dataclasses
import logging
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dreamloom.agents.context import RunContext
from dreamloom.core.interfaces import EnvStep, Observation
from dreamloom.core.spec import Spec
from dreamloom.envs.real import RealEnv
from dreamloom.studio.messages import image_url

logger = logging.getLogger(__name__)

MAX_STEPS = 100_000  # A longer episode is truncated, which bounds its list of actions.
PICTURE_SIDE, MUJOCO_SIDE = 480, 192  # pixels; MuJoCo may have to render in software


@dataclass(frozen=True, eq=False, slots=True)
class Actions:
    """A linked list of an episode's actions, newest first. Its last link has no action, and stands for the reset."""

    seed: int
    count: int = 0
    newest: tuple[float, ...] = ()
    earlier: "Actions | None" = None


@dataclass(frozen=True, eq=False)
class RealStep:
    """An observation with the transition that led to it. Fields are compressed, which shrinks Atari frames 30-fold."""

    actions: Actions
    fields: dict[str, bytes]
    picture: str | None  # the environment's own rendering, as a data URL
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    life_lost: bool = False

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    @property
    def size(self) -> int:
        return sum(map(len, self.fields.values())) + len(self.picture or "")

    def observation(self, spec: Spec) -> Observation:
        """Return the fields as a batch of one, on the CPU."""
        buffers = {key: bytearray(zlib.decompress(content)) for key, content in self.fields.items()}
        return {
            key: torch.frombuffer(buffers[key], dtype=field.dtype).view(1, *field.shape)
            for key, field in spec.observations.items()
        }


class RealEnvMirror:
    """One environment for all of a player's branches. It reaches an earlier step by replaying from the seed."""

    def __init__(self, ctx: RunContext) -> None:
        self.env, self._action_type = ctx.make_env(1, 0), ctx.spec.action.dtype
        self._renders = not ctx.spec.cameras and "rgb_array" in self.env.env.metadata.get("render_modes", ())
        self._at: Actions | None = None
        if self._renders:
            self.env.close()
            self.env = self._rendering_env(ctx)

    def begin(self, seed: int) -> RealStep:
        self._at = None
        fields = _compress(self._reset(seed))
        self._at = Actions(seed)
        return RealStep(self._at, fields, self._render())

    def step(self, real: RealStep, action: Tensor) -> RealStep | None:
        """Apply the action after `real`. Returns None if the environment, being random, cannot get back there."""
        at, self._at = self._at, None  # If the environment raises, its state is unknown.
        if real.actions is not at and _compress(self._replay(real.actions)) != real.fields:
            return None
        step = self.env.step(action)
        actions = self._at = Actions(real.actions.seed, real.actions.count + 1, tuple(action[0].tolist()), real.actions)
        return RealStep(
            actions,
            _compress(_reached(step)),
            real.picture if step.done else self._render(),  # After an ending it would show the next episode.
            step.reward.item(),
            bool(step.terminated),
            bool(step.truncated) or actions.count >= MAX_STEPS,
            step.life_lost is not None and bool(step.life_lost),
        )

    def _reset(self, seed: int) -> Observation:
        self.env.seed = seed
        return {key: frames[:, -1] for key, frames in self.env.reset().frames.items()}

    def _replay(self, link: Actions) -> Observation:
        actions = []
        while link.earlier:
            actions.append(link.newest)
            link = link.earlier
        observation = self._reset(link.seed)
        for action in reversed(actions):
            observation = _reached(self.env.step(torch.tensor([action], dtype=self._action_type)))
        return observation

    def _rendering_env(self, ctx: RunContext) -> RealEnv:
        env = dataclasses.replace(ctx.config.env, kwargs=ctx.config.env.kwargs | {"render_mode": "rgb_array"})
        training = dataclasses.replace(ctx.config.training, image_size=MUJOCO_SIDE)
        config = dataclasses.replace(ctx.config, env=env, training=training)
        try:
            return dataclasses.replace(ctx, config=config).make_env(1, 0)
        except Exception as error:  # A user's constructor may raise anything, and the game needs no picture.
            self._stop_rendering(error)
            return ctx.make_env(1, 0)

    def _render(self) -> str | None:
        if not self._renders:
            return None
        try:
            (frame,) = self.env.env.render() or ()
            picture = Image.fromarray(np.asarray(frame)).convert("RGB")
        except Exception as error:  # Such as a missing pygame or OpenGL.
            self._stop_rendering(error)
            return None
        return image_url(np.asarray(picture.reduce(max(max(picture.size) // PICTURE_SIDE, 1))))

    def _stop_rendering(self, error: Exception) -> None:
        logger.warning("The real environment is shown without its picture: %s", error)
        self._renders = False


def _reached(step: EnvStep) -> Observation:
    return step.final or step.observation


def _compress(observation: Observation) -> dict[str, bytes]:
    return {key: zlib.compress(value.numpy(force=True).tobytes(), 1) for key, value in observation.items()}
