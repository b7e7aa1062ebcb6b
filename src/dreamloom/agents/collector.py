"""Collecting experience: stepping the real environment and storing every transition."""

import logging
import math
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from zlib_ng import zlib_ng

from dreamloom.agents.agent import Agent
from dreamloom.agents.rollout import Carry, Trajectory, rollout
from dreamloom.config.schema import AgentConfig
from dreamloom.core.devices import start_download, to_device
from dreamloom.core.errors import UserError
from dreamloom.core.graphs import Graphed
from dreamloom.core.interfaces import EnvStep, Observation, rows_where
from dreamloom.core.seeds import derive_seed
from dreamloom.data.recorder import Recorder
from dreamloom.envs.real import NO_RANDOM_ACTIONS, RealEnv

logger = logging.getLogger(__name__)

RECENT_EPISODES = 10


class Collector:
    """Takes steps with random actions or with the agent, whose state it keeps between stages.

    Steps are recorded on the CPU and copied to the agent's device afterwards, so that none is read back.
    An environment cannot save its state, so a checkpoint holds its seed and every action, with a checksum of each
    result. Loading plays them again, unless the `budget` of steps is spent.
    """

    def __init__(
        self,
        env: RealEnv,
        seed: int,
        recorder: Recorder,
        agent: Agent,
        budget: float = math.inf,
        on_episode: Callable[[dict[str, float]], None] = lambda values: None,
        graphed: bool = False,
    ) -> None:
        self.recorder, self.agent, self.budget, self.num_envs = recorder, agent, budget, env.num_envs
        self._on_episode, self._env, self._seed = on_episode, env, seed
        self._act = Graphed(agent.act, agent.device) if graphed else agent.act
        self._actions, self._checksums = bytearray(), array("q")
        self.recent_scores: list[float] = []
        self._encode: Callable[[Observation], Observation] = dict
        self._raw: Observation = {}  # on the CPU
        self._observation: Observation = {}  # on the device, with its latent
        self._state = agent.initial_state(env.num_envs)
        self._held = torch.zeros(env.num_envs, *agent.spec.action.shape, dtype=agent.spec.action.dtype)
        self._held_for = torch.zeros(env.num_envs, dtype=torch.long)
        self._explored_reward, self._terminates = torch.zeros(env.num_envs), False
        self._totals = torch.zeros(2, env.num_envs, dtype=torch.float64)  # return and length of each running episode
        self._live = False

    @property
    def steps(self) -> int:
        return self.recorder.transitions

    def prepare(self, encode: bool = True) -> None:
        """Call this before each stage. With `encode`, observations reach the recorder with their latents."""
        self._encode = self.agent.encode if encode else dict
        if not self._live:
            self._reset_env()
        self._observation = self._encode(self._upload(self._raw))
        if not self._live:
            self._state, self._totals = self.agent.initial_state(self.num_envs), torch.zeros_like(self._totals)
            self.recorder.begin(self._observation | self._raw)
        self._live = True

    def step(self, action: Tensor) -> EnvStep:
        """Take a step, and return it on the agent's device."""
        step = self._record_step(action)
        flags = self._upload({name: value for name, value in step._asdict().items() if isinstance(value, Tensor)})
        return step._replace(**flags)

    def _record_step(self, action: Tensor) -> EnvStep:
        """Take a step. Only its observations are copied to the device."""
        action = self.agent.spec.action.clip(action.cpu())
        step = self._step_env(action)
        self._observation = self._encode(self._upload(step.observation))
        final = step.final and self._encode(self._upload(step.final))
        # Only the latents are taken from the device.
        recorded = step._replace(observation=self._observation | step.observation)
        self.recorder.add(action, recorded._replace(final=final | step.final) if final and step.final else recorded)
        self._totals += torch.stack([step.reward, step.valid])
        for row in step.done.nonzero()[:, 0].tolist():
            score, length = self._totals[:, row].tolist()
            self._totals[:, row] = 0
            self.recent_scores = [*self.recent_scores, score][-RECENT_EPISODES:]
            success = {} if step.success is None else {"success": float(step.success[row])}
            self._on_episode({"return": score, "length": int(length)} | success)
        return step._replace(observation=self._observation, final=final)

    def explore(self, config: AgentConfig) -> None:
        """Take one step with random actions, each repeated for a random duration to reach further states.

        With `longest_hold`, P(duration ≥ k) = 1/k, as in εz-greedy. That covers all time scales without tuning.
        With `reward_ends_hold`, only a constant reward lets an action last, until an episode has terminated. A dense
        reward guides the agent anyway, and held torques would throw over a body that then stays down.
        """
        if self._env.hardware:
            raise UserError(NO_RANDOM_ACTIONS)
        hold = config.warmup_hold if config.longest_hold is None else 1 + self._held_for % config.longest_hold
        change = (torch.rand(self.num_envs) * hold < 1) | (self._totals[1] == 0) | (self._held_for == 0)
        spec = self.agent.spec
        if (allowed := spec.allowed(self._raw)) is not None:
            change |= (spec.action.features(self._held) > allowed).any(1)
        self._held_for = self._held_for * ~change + 1
        self._held = rows_where(change, spec.action.random(self.num_envs, allowed), self._held)
        step = self._record_step(self._held)
        if config.reward_ends_hold and not self._terminates:
            self._held_for *= step.reward == self._explored_reward
            self._explored_reward, self._terminates = step.reward, bool(step.terminated.any())

    def act(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Take one step with the agent. What `meanwhile` queues on a GPU runs while the environment steps."""
        action, state = self._act(self._observation, self._state)
        chosen = start_download(action)
        meanwhile()
        self._state = self.agent.reset(state, self._record_step(chosen()).first)

    def rollout(self, steps: int) -> Trajectory:
        """Take `steps` steps with the policy, and keep its graph for an on-policy update."""
        carry = Carry(self._observation, self._state["policy"], self.agent.initial_state(self.num_envs)["policy"])
        trajectory, carry = rollout(
            self.agent.policy, self, carry, steps, lambda: self.agent.spec.allowed(self._observation)
        )
        self._state["policy"] = carry.state
        return trajectory

    def state_dict(self) -> dict[str, Any]:
        return {
            "env": {"seed": self._seed, "actions": self._logged_actions(), "checksums": np.array(self._checksums)},
            "recorder": self.recorder.state_dict(),
            "agent_state": self._state,
            "held": self._held,
            "held_for": self._held_for,
            "explored_reward": self._explored_reward,
            "terminates": self._terminates,
            "totals": self._totals,
            "recent_scores": self.recent_scores,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._actions = state["env"]["seed"], bytearray(state["env"]["actions"].numpy().tobytes())
        self._checksums = array("q", state["env"]["checksums"].tolist())
        self.recorder.load_state_dict(state["recorder"])
        self._state = {name: value.to(self.agent.device) for name, value in state["agent_state"].items()}
        self._held, self._held_for = state["held"], state["held_for"]
        self._explored_reward, self._terminates = state["explored_reward"], state["terminates"]
        self._totals, self.recent_scores = state["totals"], state["recent_scores"]
        if not self._checksums or self.steps + self.num_envs > self.budget:
            return
        if not self._env.hardware:
            logger.info("Replaying the stored actions to restore the environment")
            self._live = self._replay()
        if not self._live:
            cause = "is real hardware" if self._env.hardware else "does not replay the same from its seed"
            logger.warning("The environment %s, so new episodes begin here. All that was stored is kept.", cause)
            self.recorder.abandon()
            self._start_over()

    @contextmanager
    def lending(self) -> Iterator[RealEnv]:
        """Yield the environment for other use between stages. The running episodes end, unfinished."""
        self.recorder.flush()
        yield self._env
        self._start_over()

    def _start_over(self) -> None:
        self._seed, self._actions, self._checksums = derive_seed(self._seed, self.steps), bytearray(), array("q")
        self._live = False

    def _reset_env(self) -> None:
        self._raw = self._env.reset(self._seed)
        self._actions, self._checksums = bytearray(), array("q", [_checksum(*self._raw.values())])

    def _step_env(self, action: Tensor) -> EnvStep:
        step = self._env.step(action)
        self._raw = step.observation
        self._actions += action.numpy(force=True).tobytes()
        self._checksums.append(_checksum(*step.observation.values(), step.reward, step.terminated, step.truncated))
        return step

    def _replay(self) -> bool:
        """Play the logged actions again. Stops and returns False at the first checksum that differs."""
        actions, expected = self._logged_actions(), self._checksums
        self._reset_env()
        for index, action in enumerate(actions):
            if self._checksums[-1] != expected[index]:
                break
            self._step_env(action)
        return self._checksums == expected

    def _logged_actions(self) -> Tensor:
        flat = np.frombuffer(self._actions, self._held.numpy().dtype)
        return torch.from_numpy(flat.copy()).view(-1, *self._held.shape)

    def _upload(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {name: to_device(value, self.agent.device) for name, value in tensors.items()}


def _checksum(*tensors: Tensor) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib_ng.crc32(tensor.contiguous().numpy().data, checksum)
    return checksum
