"""The steps of a game, and how the model, the agent, the real environment and a recording produce them."""

import math
import secrets
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import PolicyOutput
from dreamloom.agents.rollout import masked, select_action
from dreamloom.agents.simulator import Simulator
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation, Prediction, State
from dreamloom.core.seeds import seeded
from dreamloom.nn.distributions import MultiCategorical
from dreamloom.studio.real_env import RealStep, RewindableEnv
from dreamloom.studio.recordings import Recording

Driver = Literal["you", "agent", "recording"]

MAX_CURVES = 64
SPREAD_SAMPLES = 4
SMALL_STATE = 2**16  # bytes; up to this size, several samples take little longer than one
STEP_BYTES, NUMBER_BYTES = 1024, 32  # rough sizes of Python objects


class Start(NamedTuple):
    """How a game begins. A game of the kind `model` starts from its recording, if any, but does not follow it."""

    kind: Literal["model", "real", "recording"] = "model"
    recording: Recording | None = None
    frame: int = 0


class Point(NamedTuple):
    """The numbers of one step that the page plots. Those of the real environment also apply to a recording."""

    score: float = 0.0
    real_score: float | None = None  # with rewards clipped as they were in training
    values: tuple[float, ...] = ()  # the first entries of the fields that are not cameras
    real_values: tuple[float, ...] | None = None
    drift: float | None = None  # the RMS difference between the model's observation and the real one
    value: float | None = None
    termination: float | None = None
    uncertainty: float | None = None


@dataclass(frozen=True, eq=False, slots=True)
class GameStep:
    """What the history keeps of a step: the inputs from which its `Snapshot` is recomputed, and its results."""

    start: Start
    driver: Driver  # who took the action that led here
    seed: int
    number: int = 0
    action: list[float] | None = None
    denoising: int = 0
    real: RealStep | None = None
    frame: int | None = None  # of the recording, as long as the game follows it
    reward: float = 0.0
    unclipped_score: float = 0.0  # of the real environment or the recording
    ended: bool = False
    point: Point = field(default_factory=Point)

    @property
    def kind(self) -> str:
        """What the model is compared with at this step."""
        return "real" if self.real else "model" if self.frame is None else "recording"

    @property
    def recording_goes_on(self) -> bool:
        return self.start.recording is not None and self.frame is not None and self.frame < self.start.recording.length

    @property
    def size(self) -> int:
        numbers = 2 * len(self.point.values) + len(self.action or ())
        return STEP_BYTES + NUMBER_BYTES * numbers + (self.real.size if self.real else 0)


class Snapshot(NamedTuple):
    """The tensors of one step, which are too large to keep for all."""

    state: State  # the world model's
    observation: Observation  # decoded from `state`
    prediction: Prediction | None
    policy: PolicyOutput | None
    observed: State  # the agent's own model state, which is updated with real observations

    @property
    def size(self) -> int:
        tensors = [*self.state.values(), *self.observation.values(), *self.observed.values()]
        return sum(each.nbytes for each in tensors) + (self.policy.state.nbytes if self.policy else 0)


class Stepper:
    """Computes one player's steps. Players share the models, so the settings here are applied at each step."""

    def __init__(self, simulator: Simulator, recordings: list[Recording], env: RewindableEnv | None) -> None:
        """`env` is the real environment, if all players share one copy."""
        self.simulator, self.recordings = simulator, recordings
        self.config, self.spec = simulator.ctx.config, simulator.ctx.spec
        self.agent, self.model = simulator.agent, simulator.model
        self.env = env or RewindableEnv(simulator.ctx)
        self.denoising = self.config.sampler.num_steps
        self.measures_spread = sum(each.nbytes for each in simulator.sample_initial(1).values()) <= SMALL_STATE
        # Without a stored termination, the model's small probability would only end games by chance.
        ends = [each.replay.store.end(each.episode) for each in recordings if not each.heldout]
        self._samples_endings = not ends or "terminated" in ends

    def first(self, start: Start) -> tuple[GameStep, Snapshot]:
        step = GameStep(start, "you", secrets.randbits(30))
        if start.kind == "real":
            step = replace(step, real=self.env.begin(step.seed))
        elif start.kind == "recording":
            step = replace(step, driver="recording", frame=start.frame)
        elif replay := self.simulator.replay:
            episodes = replay.episodes[replay.most_complete_first_rows()]
            step = replace(step, start=Start(recording=self.recordings[episodes[step.seed % len(episodes)]]))
        snapshot = self.compute(step, None)
        return replace(step, point=self._point(step, snapshot, 0.0, 0.0)), snapshot

    def next(
        self, now: GameStep, before: Snapshot, driver: Driver, chosen: list[float] | None
    ) -> tuple[GameStep, Snapshot]:
        """Take one step. The model's sampled ending applies only if the model runs alone."""
        frame, real_reward = None, 0.0
        if driver == "recording" and (recording := now.start.recording) and now.frame is not None:
            frame = now.frame + 1
            action, real_reward = recording.action_after(now.frame), recording.reward(frame)
        elif driver == "agent" and before.policy:  # Its distribution is tempered already.
            action = self.spec.action.clip(select_action(before.policy.distribution, self.config.eval.deterministic))
        else:
            action = self._tensor(chosen)
        if real := now.real and self.env.step(now.real, action):
            real_reward = real.reward
        seed = secrets.randbits(30)
        step = GameStep(now.start, driver, seed, now.number + 1, action[0].tolist(), self.denoising, real, frame)
        snapshot = self.compute(step, before)
        assert snapshot.prediction is not None
        reward, termination = snapshot.prediction.reward.item(), snapshot.prediction.termination.item()
        clipped = float(np.sign(real_reward)) if self.config.agent.clip_rewards else real_reward
        point = self._point(step, snapshot, now.point.score + reward, (now.point.real_score or 0) + clipped)
        uncertainty = self._uncertainty(before.state, action, snapshot.prediction)
        numbers = (*point.values, reward, termination, uncertainty or 0, point.value or 0, point.drift or 0)
        if not all(map(math.isfinite, numbers)):
            raise UserError("The model's prediction is no longer finite. Go back some steps, or start a new game.")
        ended = real.ended if real else frame is None and self._samples_endings and torch.rand(()).item() < termination
        point = point._replace(termination=termination, uncertainty=uncertainty)
        score = now.unclipped_score + real_reward
        return replace(step, reward=reward, unclipped_score=score, ended=ended, point=point), snapshot

    def compute(self, step: GameStep, before: Snapshot | None) -> Snapshot:
        """Return a step's snapshot from that of the step before. The step's seed makes the result repeatable."""
        with seeded(step.seed):
            if before is None:
                prediction, state = None, self._initial_state(step)
            else:
                if self.model.info.flow:
                    self.model.info.flow.num_steps = step.denoising
                features = self.spec.action.features(self._tensor(step.action))
                prediction, state = self.simulator.imagine(before.state, features)
            return Snapshot(state, self.agent.render(state), prediction, *self._policy(step, state, before))

    def reference(self, step: GameStep) -> Observation | None:
        """Return the observation of the real environment or of the recording after the same actions, if known."""
        if step.real:
            return {key: value.to(self.agent.device) for key, value in step.real.observation(self.spec).items()}
        return step.start.recording.observation(step.frame) if step.start.recording and step.frame is not None else None

    def present_fields(self, state: State) -> list[str]:
        """Return the observation fields that the episode has. Recordings may lack some."""
        mask, layout = state.get("real"), self.agent.encoder_info.layout
        if not self.model.info.reads_scene or mask is None:
            return list(self.spec.observations)
        places = {key: layout.parts[key].start if layout else n for n, key in enumerate(self.spec.observations)}
        return [key for key, place in places.items() if mask.flatten()[place]]

    def _initial_state(self, step: GameStep) -> State:
        if recording := step.start.recording:
            rows = recording.rows[[step.start.frame]]
            return self.model.start(recording.replay.batch_at(rows, self.model.info.context))
        observation = self.reference(step)
        return self.agent.model_state_at(observation) if observation else self.simulator.sample_initial(1)

    def _policy(self, step: GameStep, state: State, before: Snapshot | None) -> tuple[PolicyOutput | None, State]:
        """Run the policy: on the real observation if there is one, as evaluation does, and else on the model's."""
        agent, settings, observed = self.agent, self.config.eval, State()
        if agent.policy is None:
            return None, observed
        memory = before.policy.state if before and before.policy else None
        if step.real and (observation := self.reference(step)):
            carried = agent.initial_state(1)
            if before and memory is not None:
                carried = agent.next_state({"policy": memory}, before.observed, self._tensor(step.action))
            features, observed = agent.observe(observation, carried)
            noisy = {"noisy": not settings.deterministic} if getattr(agent.policy, "samples_in_forward", False) else {}
            hidden, memory = agent.policy(features, carried["policy"], **noisy)
            distribution = masked(agent.policy.distribution(hidden), self.spec.allowed(features))
            output = PolicyOutput(distribution, agent.policy.value(hidden), memory)
        else:
            output = agent.evaluate_policy(state, memory)
        if isinstance(output.distribution, MultiCategorical) and not settings.deterministic:
            output = output._replace(distribution=output.distribution.tempered(settings.temperature))
        return output, observed

    def _tensor(self, action: list[float] | None) -> Tensor:
        return torch.tensor([action], dtype=self.spec.action.dtype, device=self.agent.device)

    def _uncertainty(self, state: State, action: Tensor, prediction: Prediction) -> float | None:
        """Return the model's own uncertainty, or else the RMS standard deviation of several sampled observations."""
        if prediction.uncertainty is not None:
            return prediction.uncertainty.item()
        if not self.measures_spread:
            return None
        copies = {name: value.repeat_interleave(SPREAD_SAMPLES, 0) for name, value in state.items()}
        actions = self.spec.action.features(action).repeat_interleave(SPREAD_SAMPLES, 0)
        samples = self.agent.render(self.simulator.imagine(copies, actions)[1])
        return self._compared(samples, state).var(0).mean().sqrt().item()

    def _point(self, step: GameStep, snapshot: Snapshot, score: float, real_score: float) -> Point:
        value = snapshot.policy.value.item() if snapshot.policy else None
        point = Point(score, values=self._values(snapshot.observation), value=value)
        if (reference := self.reference(step)) is None:
            return point
        error = self._compared(snapshot.observation, snapshot.state) - self._compared(reference, snapshot.state)
        drift = error.square().mean().sqrt().item()
        return point._replace(real_score=real_score, real_values=self._values(reference), drift=drift)

    def _compared(self, observation: Observation, state: State) -> Tensor:
        """Return the values [B, D] in which observations are compared: pixels from 0 to 1, or else all entries."""
        keys = self.present_fields(state)
        pixels = [observation[key] / 255 for key in keys if key in self.spec.cameras]
        return torch.cat([each.flatten(1).float() for each in pixels or [observation[key] for key in keys]], 1)

    def _values(self, observation: Observation) -> tuple[float, ...]:
        keys = [key for key in self.spec.observations if key not in self.spec.cameras]
        return tuple(value for key in keys for value in observation[key][0, :MAX_CURVES].tolist())[:MAX_CURVES]
