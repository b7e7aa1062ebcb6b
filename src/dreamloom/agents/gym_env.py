"""The learned simulator with Gymnasium's interface and the original environment's spaces."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from dreamloom.agents.agent import Agent
from dreamloom.agents.controller import as_batch
from dreamloom.agents.imagined_env import ImaginedEnv
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation, State
from dreamloom.core.seeds import torch_seeded
from dreamloom.envs import layout
from dreamloom.envs.masks import MASK
from dreamloom.envs.spaces import Spaces
from dreamloom.report.pictures import draw

_METADATA = {"render_modes": ["rgb_array"], "render_fps": 15}


class LearnedVectorEnv(VectorEnv):
    """All copies advance in one pass of the model, and restart at the step after their episode's end.

    Random numbers come from the environment's own seed, and torch's global generator is left unchanged.
    """

    def __init__(
        self,
        imagined: ImaginedEnv,
        agent: Agent,
        starts: Callable[[Observation | None, Any], State],
        spaces: Spaces,
        num_envs: int,
        render_mode: str | None,
        latents: bool = False,
    ) -> None:
        """`starts` takes the observations and the text that `reset` got. With `latents`, nothing is decoded."""
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array', but is {render_mode!r}.")
        self.metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space, self.single_action_space = spaces.observation_space, spaces.action_space
        if latents:
            shape = imagined.model.info.feature_shape or agent.autoencoder.latent_shape
            self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, tuple(shape))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(spaces.action_space, num_envs)
        self.imagined, self._decode, self._spaces, self._device = imagined, agent.render, spaces, agent.device
        self._starts, self._latents = starts, latents
        self._started = self._restarting = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """The options `observation` and `text`, one for each copy, hold for all episodes until the next `reset`."""
        options = options or {}
        if "reset_mask" in options:
            raise ValueError("The learned environment restarts its copies by itself and takes no reset_mask.")
        given = self.fields(options["observation"], 1) if "observation" in options else None
        return self.begin(seed, given, options.get("text"))

    @torch.no_grad()
    def begin(self, seed: int | None, given: Observation | None, text: Any) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.imagined.sample_starts = functools.partial(self._starts, given, text)
        with self._seeded():
            self.imagined.reset()
        self._started, self._restarting = True, False
        return self._observe()

    @torch.no_grad()
    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._started:
            raise gym.error.ResetNeeded("Call reset() before step().")
        with self._seeded():
            if self._restarting:
                self.imagined.start = self.imagined.sample_starts()
            step = self.imagined.step(torch.from_numpy(self._encode(actions)).to(self._device))
        self._restarting = bool(step.done.any())
        reward, terminated, truncated = (x.cpu().numpy() for x in (step.reward, step.terminated, step.truncated))
        observations, info = self._observe()
        return observations, reward.astype(np.float64), terminated, truncated, info

    @torch.no_grad()
    def render(self) -> tuple[np.ndarray, ...] | None:
        if self.render_mode is None:
            return None
        if not self._started:
            raise gym.error.ResetNeeded("Call reset() before render().")
        decoded = self._decode(self.imagined.state)
        frames = [decoded[key].cpu().numpy() for key in self._spaces.spec.cameras]
        latents = self.imagined.model.features(self.imagined.state).flatten(1).cpu().numpy()
        return tuple(draw([camera[row] for camera in frames], latents[row]) for row in range(self.num_envs))

    def _seeded(self) -> Any:
        return torch_seeded(int(self.np_random.integers(2**62)), self._device)

    def fields(self, observations: Any, axes: int) -> Observation:
        try:
            given = as_batch(observations, self._spaces, self._device, axes)
        except UserError as error:
            raise UserError(f"options['observation'] does not fit {self._spaces.observation_space}: {error}") from None
        if len(next(iter(given.values()))) != self.num_envs:
            raise UserError(f"options['observation'] must hold an observation for each of {self.num_envs} copies.")
        return given

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        """Return the observations, and an info with the predicted action mask if the run has one."""
        state, decodes = self.imagined.state, not self._latents or self._spaces.spec.mask_key or self._spaces.info_mask
        decoded = {key: value.cpu() for key, value in self._decode(state).items()} if decodes else {}
        allowed, name = self._spaces.spec.allowed(decoded), self._spaces.info_mask
        mask = decoded[name] > 0.5 if allowed is None and name else allowed
        info = {} if mask is None else {MASK: mask.numpy().astype(np.int8), f"_{MASK}": np.ones(self.num_envs, bool)}
        if self._latents:
            return self.imagined.model.features(state).float().numpy(force=True).copy(), info
        return self._spaces.decode({key: value.numpy() for key, value in decoded.items()}), info

    def _encode(self, actions: Any) -> np.ndarray:
        try:
            return self._spaces.encode_actions(actions, (self.num_envs,))
        except (TypeError, ValueError, UserError):
            raise ValueError(
                f"Expected {self.num_envs} action(s) from {self.single_action_space}, but got {actions!r}."
            ) from None


class LearnedEnv(gym.Env):
    """A `LearnedVectorEnv` of one copy as a plain `gymnasium.Env`."""

    def __init__(self, copies: LearnedVectorEnv) -> None:
        self.metadata, self.render_mode = dict(_METADATA), copies.render_mode
        self.observation_space, self.action_space = copies.single_observation_space, copies.single_action_space
        self._copies = copies

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._copies.np_random = self.np_random
        options = options or {}
        given = self._copies.fields(options["observation"], 0) if "observation" in options else None
        return self._single(*self._copies.begin(None, given, options.get("text")))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            batch = layout.stack(self.action_space, [action])
        except UserError:
            raise ValueError(f"Expected an action from {self.action_space}, but got {action!r}.") from None
        observations, reward, terminated, truncated, infos = self._copies.step(batch)
        observation, info = self._single(observations, infos)
        return observation, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        frames = self._copies.render()
        return frames and frames[0]

    def _single(self, observations: Any, infos: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        info = {MASK: infos[MASK][0]} if infos else {}
        return next(iterate(self._copies.observation_space, observations)), info
