"""Batched environments of tensors, modelled on those of ManiSkill and Isaac Lab."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from helpers import configured_env, stored_episodes, train_joint

from dreamloom import UserError
from dreamloom.data.recorder import Recorder
from dreamloom.data.store import EpisodeStore


class Counters(gym.Env):
    """Two copies count steps in buffers that they reuse. The first terminates at 3, and the second is cut at 5."""

    num_envs = 2
    single_action_space = Box(-1, 1, (1,))
    single_observation_space = Dict(agent=Dict(t=Box(-np.inf, np.inf, (1,))), grasped=Box(0, 1, (), bool), extra=Dict())

    def __init__(self, resets=False, final_key=None):
        self.observation_space = batch_space(self.single_observation_space, 2)
        self.action_space = batch_space(self.single_action_space, 2)
        self.t, self.resets, self.final_key = torch.zeros(2, 1), resets, final_key

    def observe(self, t):
        return {"agent": {"t": t}, "grasped": t[:, 0] > 1, "extra": {}}

    def reset(self, *, seed=None, options=None):
        self.t[options["env_idx"] if options else slice(None)] = 0
        return self.observe(self.t), {}

    def step(self, action):
        self.t += 1 + 0 * action.to(self.t.device)
        terminated, truncated = (self.t[:, 0] == torch.tensor(ends) for ends in ([3, -1], [-1, 5]))
        reward, info = self.t[:, 0].clone(), {"log": {"success": torch.zeros(2)}}
        if self.resets and (done := terminated | truncated).any():
            info |= {self.final_key: self.observe(self.t.clone())} if self.final_key else {}
            self.t[done] = 0
        return self.observe(self.t), reward, terminated, truncated, info


class Vector(VectorEnv):
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def reset(self, **arguments):
        return self._env.reset(**arguments)

    def step(self, action):
        return self._env.step(action)


IsaacLab = type("ManagerBasedRLEnv", (Counters,), {"__module__": "isaaclab.envs.manager_based_rl_env"})
ManiSkill = type("BaseEnv", (Counters,), {"__module__": "mani_skill.envs.sapien_env"})
ManiSkillVector = type("ManiSkillVectorEnv", (Vector,), {"__module__": "mani_skill.vector", "auto_reset": True})
Stated = type("Stated", (Vector,), {"metadata": {"autoreset_mode": AutoresetMode.SAME_STEP}})


def episodes(path, make, **settings):
    env = configured_env(make, **settings)
    store = EpisodeStore.create(path, env.spaces.spec)
    recorder = Recorder(store, 2)
    recorder.begin(env.reset())
    for _ in range(7):
        recorder.add(torch.zeros(2, 1), env.step(torch.zeros(2, 1)))
    found = [(store.episode(number), store.end(number)) for number in range(2)]
    return [(each["observation/agent.t"][:, 0].tolist(), each["reward"].sum(), end) for each, end in found]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: gym.Wrapper(ManiSkill()), {}),
        (lambda: ManiSkillVector(ManiSkill(True, "final_observation")), {}),
        (lambda: gym.Wrapper(IsaacLab(True, "final_obs")), {}),
        (lambda: Stated(Counters(True, "final_observation")), {}),
        (lambda: Vector(Counters(True, "final_observation")), {"autoreset": "same_step"}),
    ],
)
def test_episodes_are_stored_whole_and_cross_no_reset(tmp_path, make, settings):
    expected = [([0, 1, 2, 3], 6, "terminated"), ([0, 1, 2, 3, 4, 5], 15, "truncated")]
    assert episodes(tmp_path, make, **settings) == expected


def test_without_final_observations_a_termination_is_kept_and_a_cut_step_is_not(tmp_path):
    assert episodes(tmp_path, lambda: IsaacLab(True)) == [([0, 1, 2, 2], 6, "terminated"), ([0, 1, 2, 3, 4], 10, None)]


def test_a_batched_space_may_leave_out_a_part_of_the_observation():
    env = IsaacLab(True, "final_obs")
    env.observation_space = env.observation_space["agent"]["t"]
    assert configured_env(lambda: env, 1).reset()["grasped"].shape == (2, 1)


def test_an_unstated_mode_is_refused_even_if_another_environment_wrote_to_the_shared_metadata(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    for make in (lambda: Vector(Counters(True)), lambda: Counters(True)):
        with pytest.raises(UserError, match=r"Set env\.autoreset"):
            configured_env(make)


def test_a_simulator_that_exists_only_once_at_a_time_trains_and_is_scored(tmp_path):
    class Single(IsaacLab):
        is_open = False

        def __init__(self):
            assert not Single.is_open
            Single.is_open = True
            super().__init__(True)

        def close(self):
            Single.is_open = False

    run = train_joint(tmp_path, {"env.steps": 80, "eval.eval_interval": 20}, env=Single)
    assert run.evaluate()["returns"] == [6, 15]
    assert all((np.diff(each["observation/agent.t"][:, 0]) >= 0).all() for each, _ in stored_episodes(tmp_path))
