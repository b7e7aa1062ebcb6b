"""The real environment beside the model, which can go back to any earlier step."""

import functools
import logging
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dreamloom.agents.context import RunContext
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation
from dreamloom.core.spec import Spec
from dreamloom.envs.real import RealEnv
from dreamloom.studio.messages import image_url

logger = logging.getLogger(__name__)

PICTURE_SIDE, MUJOCO_SIDE = 480, 192  # pixels; MuJoCo may have to render in software


@dataclass(frozen=True, eq=False, repr=False)
class RealStep:
    """An observation with the transition that led to it. Fields are compressed, which shrinks Atari frames 30-fold."""

    seed: int  # of the episode's reset
    fields: dict[str, bytes]
    picture: str | None  # the environment's own rendering, as a data URL
    previous: "RealStep | None" = None
    action: tuple[float, ...] = ()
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


class RewindableEnv:
    """One environment for all of a player's branches, made at first use. It rewinds by replaying from the seed."""

    def __init__(self, ctx: RunContext) -> None:
        self._ctx, self._renders = ctx, False
        self._at: RealStep | None = None

    @functools.cached_property
    def env(self) -> RealEnv:
        """The environment. Without cameras, it is made with the render mode `rgb_array` if it has that."""
        ctx = self._ctx
        if not ctx.config.env.id:
            raise UserError("This run has no real environment. Start 'dreamloom play' with env.id=...")
        plain = ctx.make_env()
        self._renders = not ctx.spec.cameras and "rgb_array" in plain.env.metadata.get("render_modes", ())
        if not self._renders:
            return plain
        plain.close()
        env = replace(ctx.config.env, kwargs=ctx.config.env.kwargs | {"render_mode": "rgb_array"})
        config = replace(ctx.config, env=env, training=replace(ctx.config.training, image_size=MUJOCO_SIDE))
        try:
            return replace(ctx, config=config).make_env()
        except Exception as error:  # A user's constructor may raise anything, and the game needs no picture.
            self._stop_rendering(error)
            return ctx.make_env()

    def begin(self, seed: int) -> RealStep:
        self._at = None
        self._at = RealStep(seed, _compress(self.env.reset(seed)), self._render())
        return self._at

    def step(self, real: RealStep, action: Tensor) -> RealStep | None:
        """Apply the action after `real`. Returns None if the environment is random or real, and cannot get back."""
        at, self._at = self._at, None  # If the environment raises, its state is unknown.
        if real is not at and (self._ctx.config.env.hardware or _compress(self._replay(real)) != real.fields):
            return None
        step = self.env.step(action)
        self._at = RealStep(
            real.seed,
            _compress(step.final or step.observation),
            real.picture if step.done else self._render(),  # After an ending it would show the next episode.
            real,
            tuple(action[0].tolist()),
            step.reward.item(),
            bool(step.terminated),
            bool(step.truncated),
            step.life_lost is not None and bool(step.life_lost),
        )
        return self._at

    def close(self) -> None:
        self._at = None
        if env := vars(self).pop("env", None):
            env.close()

    def _replay(self, real: RealStep) -> Observation:
        actions = []
        while real.previous:
            actions.append(real.action)
            real = real.previous
        observation = self.env.reset(real.seed)
        for action in reversed(actions):
            observation = self.env.step(torch.tensor([action], dtype=self._ctx.spec.action.dtype)).observation
        return observation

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


def _compress(observation: Observation) -> dict[str, bytes]:
    return {key: zlib.compress(value.numpy(force=True).tobytes(), 1) for key, value in observation.items()}
