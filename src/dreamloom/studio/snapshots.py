"""One step of a game, and how the model, the real environment and a recording produce the next."""

import functools
import math
import secrets
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import PolicyOutput
from dreamloom.agents.rollout import select_action
from dreamloom.agents.run import AgentRun
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation, Prediction, State
from dreamloom.studio.library import Library
from dreamloom.studio.real_env import RealEnvMirror, RealStep

Driver = Literal["you", "agent", "recording"]

MAX_CURVES = 64
SPREAD_SAMPLES = 4
SMALL_STATE = 2**16  # bytes; up to this size, several samples take little longer than one
OVERHEAD = 2**13  # bytes, a rough allowance for a snapshot's Python objects


@dataclass(frozen=True)
class Start:
    """Where a game begins: at a stored frame, in the real environment, or by default in the model alone."""

    real: bool = False
    episode: int | None = None
    frame: int = 0


@dataclass(frozen=True, eq=False)
class Reference:
    """What really happened after the same actions: a step of the real environment, or a row of a recording."""

    real: RealStep | None = None
    row: int | None = None
    score: float = 0.0
    model_score: float = 0.0  # with rewards clipped as they were in training, to compare with the model's
    values: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Snapshot:
    start: Start
    state: State  # the world model's
    policy: PolicyOutput | None
    reference: Reference | None
    driver: Driver  # who took the action that led here
    values: tuple[float, ...] = ()  # the first entries of the fields that are not cameras
    step: int = 0
    action: list[float] | None = None
    reward: float = 0.0
    score: float = 0.0
    termination: float | None = None  # the model's probability
    uncertainty: float | None = None
    ended: bool = False

    @property
    def real(self) -> RealStep | None:
        return self.reference.real if self.reference else None

    @property
    def row(self) -> int | None:
        return self.reference.row if self.reference else None

    @functools.cached_property
    def size(self) -> int:
        tensors = [*self.state.values(), *([self.policy.state] if self.policy else [])]
        return OVERHEAD + sum(each.nbytes for each in tensors) + (self.real.size if self.real else 0)


class Stepper:
    """Makes one player's snapshots. Players share the models, so the settings here are applied at each step."""

    def __init__(self, run: AgentRun) -> None:
        self.run, self.spec, self.simulator = run, run.ctx.spec, run.simulator
        self.agent, self.model = run.simulator.agent, run.simulator.model
        self.library = Library(run.simulator.replay)
        self.denoising = run.config.sampler.num_steps
        state_bytes = sum(each.nbytes for each in self.simulator.sample_initial(1).values())
        self.measures_spread = not self.model.info.has_uncertainty and state_bytes <= SMALL_STATE
        self._samples_endings = self.library.has_terminations()
        self._mirror: RealEnvMirror | None = None
        self._rendered: tuple[State, Observation] | None = None

    def first(self, start: Start) -> Snapshot:
        reference = None
        if start.episode is not None:
            row = self.library.row(start.episode, start.frame)
            state = self.model.start(self.library.replay.batch_at(np.array([row]), self.model.info.context))
            reference = self._compared(Reference(row=row))
        elif start.real:
            if not self.run.config.env.id:
                raise UserError("This run has no real environment. Start 'dreamloom play' with env.id=...")
            self._mirror = self._mirror or RealEnvMirror(self.run.ctx)
            reference = self._compared(Reference(self._mirror.begin(secrets.randbits(30))))
            state = self.agent.model_state_at(self.observation(reference))
        else:
            state = self.simulator.sample_initial(1)
        policy = None if self.agent.policy is None else self.agent.evaluate_policy(state)
        driver: Driver = "you" if start.episode is None else "recording"
        return Snapshot(start, state, policy, reference, driver, self._values(self.render(state)))

    def next(self, now: Snapshot, driver: Driver, chosen: list[float] | None) -> Snapshot:
        """Take one step. The model's sampled ending applies only where there is no reference."""
        action = self._action(now, driver, chosen)
        prediction, state, uncertainty = self._imagine(now.state, self.spec.action.features(action))
        policy = now.policy and self.agent.evaluate_policy(state, now.policy.state)
        values, reward = self._values(self.render(state)), prediction.reward[0].item()
        termination = prediction.termination[0].item()
        numbers = (*values, reward, termination, uncertainty or 0, policy.value.item() if policy else 0)
        if not all(map(math.isfinite, numbers)):
            raise UserError("The model's prediction is no longer finite. Go back some steps, or start a new game.")
        reference = self._next_reference(now, driver, action)
        if reference:
            ended = bool(reference.real and reference.real.ended)
        else:
            ended = self._samples_endings and torch.rand(()).item() < termination
        return Snapshot(
            now.start,
            state,
            policy,
            reference,
            driver,
            values,
            step=now.step + 1,
            action=action[0].tolist(),
            reward=reward,
            score=now.score + reward,
            termination=termination,
            uncertainty=uncertainty,
            ended=ended,
        )

    def render(self, state: State) -> Observation:
        """Decode a model state. The last result is cached, as a step needs it for its snapshot and for its view."""
        if self._rendered is None or self._rendered[0] is not state:
            self._rendered = state, self.agent.render(state)
        return self._rendered[1]

    def observation(self, reference: Reference) -> Observation:
        if reference.real:
            return {key: value.to(self.agent.device) for key, value in reference.real.observation(self.spec).items()}
        return self.library.replay.observations(np.array([reference.row]))

    def present_fields(self, state: State) -> list[str]:
        """Return the observation fields that the episode has. Recordings may lack some."""
        mask, layout = state.get("real"), self.agent.encoder_info.layout
        if not self.model.info.reads_scene or mask is None:
            return list(self.spec.observations)
        places = {key: layout.parts[key].start if layout else n for n, key in enumerate(self.spec.observations)}
        return [key for key, place in places.items() if mask.flatten()[place]]

    def close(self) -> None:
        if self._mirror:
            self._mirror.env.close()
            self._mirror = None

    def _action(self, now: Snapshot, driver: Driver, chosen: list[float] | None) -> Tensor:
        if driver == "recording":
            assert now.row is not None
            return self.library.action_after(now.row)
        if driver == "agent":
            assert now.policy is not None
            settings = self.run.config.eval
            return select_action(now.policy.distribution, settings.deterministic, settings.temperature)
        return torch.tensor([chosen], dtype=self.spec.action.dtype, device=self.agent.device)

    def _imagine(self, state: State, action: Tensor) -> tuple[Prediction, State, float | None]:
        """Also return the model's own uncertainty, or else the RMS standard deviation of several sampled latents."""
        if self.model.info.flow:
            self.model.info.flow.num_steps = self.denoising
        if not self.measures_spread:
            prediction, state = self.simulator.imagine(state, action)
            return prediction, state, None if prediction.uncertainty is None else prediction.uncertainty.item()
        copies = {name: value.repeat_interleave(SPREAD_SAMPLES, 0) for name, value in state.items()}
        prediction, copies = self.simulator.imagine(copies, action.repeat_interleave(SPREAD_SAMPLES, 0))
        spread = prediction.latent.float().var(0).mean().sqrt().item() or None  # A deterministic model has none.
        return prediction, {name: value[:1].clone() for name, value in copies.items()}, spread

    def _next_reference(self, now: Snapshot, driver: Driver, action: Tensor) -> Reference | None:
        changes: dict[str, Any]
        if now.real and self._mirror and (real := self._mirror.step(now.real, action)):
            changes, reward = {"real": real}, real.reward
        elif driver == "recording" and (row := self.library.next_row(now.row)) is not None:
            changes, reward = {"row": row}, self.library.reward(row)
        else:
            return None
        assert now.reference is not None
        learned = float(np.sign(reward)) if self.run.config.agent.clip_rewards else reward
        changes |= {"score": now.reference.score + reward, "model_score": now.reference.model_score + learned}
        return self._compared(Reference(**changes))

    def _compared(self, reference: Reference) -> Reference:
        if len(self.spec.cameras) == len(self.spec.observations):
            return reference
        return replace(reference, values=self._values(self.observation(reference)))

    def _values(self, observation: Observation) -> tuple[float, ...]:
        keys = [key for key in self.spec.observations if key not in self.spec.cameras]
        return tuple(value for key in keys for value in observation[key][0, :MAX_CURVES].tolist())[:MAX_CURVES]
