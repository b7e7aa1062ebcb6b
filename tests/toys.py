"""Small environments and models whose right answers are known."""

import itertools
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from dreamloom.models.latent.model import MlpWorldModel


class Counting(gym.Env):
    """Shows [episode, step] and pays the step's number. Episodes terminate and are truncated in turn."""

    observation_space = spaces.Box(0, 10_000, (2,), np.float32)
    action_space = spaces.Discrete(256)

    def __init__(self, length=3):
        self.length, self.episode = length, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        odd = self.episode % 2 == 1
        return np.float32([self.episode, self.t]), float(self.t), over and not odd, over and odd, {}


class Dot(gym.Env):
    """A dot moves left or right on a 16×16 screen and is paid in the right half. Falling off the left ends it."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = int(self.np_random.integers(1, 7))
        return self.frame(), {}

    def step(self, action):
        self.x = min(self.x + (0, -1, 1)[action], 7)
        return self.frame(), 2.0 * (self.x >= 5), self.x == 0, False, {}

    def frame(self):
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[6:10, 2 * self.x : 2 * self.x + 2] = 255
        return frame


class Catch(gym.Env):
    """A striped paddle catches a falling ball for a point, or loses one of three lives, which a bar shows."""

    observation_space = spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle, self.lives, self.t = 20, 3, 0
        self.serve()
        return self.frame(), {"lives": self.lives}

    def serve(self):
        self.ball = [8, 4 * int(self.np_random.integers(2, 10))]

    def step(self, action):
        self.paddle, self.t = min(max(self.paddle + (0, -4, 4)[action], 0), 40), self.t + 1
        self.ball[0] += 4
        landed = self.ball[0] > 40
        caught = landed and 0 <= self.ball[1] - self.paddle < 8
        if landed:
            self.lives -= not caught
            self.serve()
        return self.frame(), float(caught), not self.lives, self.t == 90, {"lives": self.lives}

    def frame(self):
        frame = np.full((48, 48, 3), 40, np.uint8)
        frame[:3, : 8 * self.lives] = (200, 0, 0)
        frame[42:44, self.paddle : self.paddle + 8], frame[44:46, self.paddle : self.paddle + 8] = 255, (0, 200, 0)
        frame[self.ball[0] : self.ball[0] + 2, self.ball[1] : self.ball[1] + 2] = (200, 200, 0)
        return frame


class Unrepeatable(gym.Env):
    """No two observations are the same, whatever the seed."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)
    ticket = itertools.count()

    def reset(self, *, seed=None, options=None):
        return np.float32([next(self.ticket)]), {}

    def step(self, action):
        return np.float32([next(self.ticket)]), 1.0, False, False, {}


class Poisoned(gym.Env):
    """Gives a NaN after 30 steps."""

    observation_space = spaces.Dict(speed=spaces.Box(-np.inf, np.inf, (1,), np.float32))
    action_space = spaces.Discrete(2)

    def __init__(self, where):
        self.where, self.steps = where, 0

    def reset(self, *, seed=None, options=None):
        return {"speed": np.float32([0])}, {}

    def step(self, action):
        self.steps += 1
        value = {"observation": float(action), "reward": 1.0} | ({self.where: np.nan} if self.steps > 30 else {})
        return {"speed": np.float32([value["observation"]])}, value["reward"], False, False, {}


class StandStill(gym.Env):
    """Solved by doing nothing. It also prints, as research code does."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        print("resetting")
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([action / 4]), float(action == 0), False, False, {}


class Coin(gym.Env):
    """Each step flips a coin that shows heads 30% of the time, and pays for heads."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(face=spaces.Discrete(2), sign=spaces.Box(-1, 1, (1,), np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        heads = int(self.np_random.random() < 0.3)
        return {"face": heads, "sign": np.float32([2 * heads - 1])}, float(heads), False, False, {}


class Cue(gym.Env):
    """Shows a side once. Six blank steps later, naming that side pays 1."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.t = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.t += 1
        over = self.t == 7
        return np.float32([0, self.t == 6]), float(over and action == self.side), over, False, {}


class Slider(gym.Env):
    """A point on a line, pushed by an action in [8, 12] of which 10 is no push. It is paid for being near zero."""

    action_space = spaces.Box(8, 12, (1,), np.float32)
    observation_space = spaces.Box(-5, 5, (1,), np.float64)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-3, 3, 1)
        return self.x.copy(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x = np.clip(self.x + (action - 10) / 4, -5, 5)
        return self.x.copy(), -self.pay * abs(self.x[0]), False, False, {}


class Sampled(gym.Env):
    """Any two spaces, with observations drawn at random."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observation_space.sample(), 1.0, False, self.t == 9, {}


EVERY_KIND = spaces.Dict(
    arm=spaces.Box(-2, 2, (3,)),
    mode=spaces.MultiDiscrete([2, 3]),
    camera=spaces.Box(0, 255, (20, 36, 3), np.uint8),
    depth=spaces.Box(0.1, 9, (16, 16)),
    stack=spaces.Box(0, 255, (2, 16, 16, 3), np.uint8),
    view=spaces.Box(0, 255, (3, 3, 3), np.uint8),
    window=spaces.Box(-1, 1, (4, 2)),
)
MIXED_ACTION = spaces.Dict(gear=spaces.Discrete(3), push=spaces.Box(2, 3, (2,)))


class Bands(gym.Env):
    """Lights one of three bands for an episode. Naming it pays 1."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.band, self.frame = self.np_random.integers(3), np.zeros((16, 16, 3), np.uint8)
        self.frame[5 * self.band : 5 * self.band + 5] = 255
        return self.frame.copy(), {}

    def step(self, action):
        return self.frame.copy(), float(action == self.band), False, False, {}


class Turnstile(gym.Env):
    """Shows the step t, forbids the action t % 3 and pays 1 a step. `source` says where the mask is given."""

    action_space = spaces.Discrete(3)
    metadata: ClassVar[dict] = {"render_modes": ["rgb_array"]}

    def __init__(self, source="info", strict=True, render_mode=None):
        self.source, self.strict, self.render_mode = source, strict, render_mode
        self.observation_space = spaces.Box(0, 9, (1,))
        if source == "observation":
            self.observation_space = spaces.Dict(t=self.observation_space, action_mask=spaces.Box(0, 1, (3,)))
        if source == "method":
            self.action_masks = lambda: self.mask().tolist()

    def mask(self):
        return np.arange(3) != self.t % 3

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe()

    def step(self, action):
        assert self.mask()[action] or not self.strict, f"{action} is forbidden at step {self.t}"
        self.t += 1
        observation, info = self.observe()
        return observation, 1.0, False, self.t == 5, info

    def observe(self):
        t = np.float32([self.t])
        if self.source == "observation":
            return {"t": t, "action_mask": np.float32(self.mask())}, {}
        return t, {"action_mask": self.mask()} if self.source == "info" else {}

    def render(self):
        return np.full((16, 16, 3), self.t, np.uint8)


class WideWorldModel(MlpWorldModel):
    def __init__(self, spec, latent_shape, flow, width: int, head_width: int, factor: int = 1, **rest):
        super().__init__(spec, latent_shape, flow, width=width * factor, head_width=head_width, **rest)


class FailingWorldModel(MlpWorldModel):
    calls: ClassVar[list] = []

    def loss(self, window):
        total, terms = super().loss(window)
        self.calls.append(None)
        terms["reward"] = terms["reward"] * (torch.nan if len(self.calls) > 12 else 1)
        return total + terms["reward"], terms


gym.register("Counting-v0", Counting)
gym.register("Catch-v0", Catch)
gym.register("Coin-v0", Coin, max_episode_steps=50)
gym.register("Turnstile-v0", Turnstile)
gym.register("Cue-v0", Cue)
gym.register("Slider-v0", Slider, max_episode_steps=15)
gym.register("Dot-v0", Dot, max_episode_steps=20)
gym.register("Unrepeatable-v0", Unrepeatable, max_episode_steps=7)
gym.register("NanObservation-v0", Poisoned, max_episode_steps=10, kwargs={"where": "observation"})
gym.register("NanReward-v0", Poisoned, max_episode_steps=10, kwargs={"where": "reward"})
gym.register("StandStill-v0", StandStill, max_episode_steps=10)
gym.register("Bands-v0", Bands, max_episode_steps=10)
gym.register("EveryKind-v0", lambda: Sampled(EVERY_KIND, MIXED_ACTION))
