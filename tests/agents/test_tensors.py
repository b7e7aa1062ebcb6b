"""`Run.encode` and `Run.rollout` on every world model, and `Episodes`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import train_joint
from tiny_runs import tiny_run
from torch.utils._pytree import tree_map

import dreamloom
from dreamloom import Episodes, UserError
from dreamloom.envs import layout


@pytest.mark.parametrize(
    "name", ["atari", "objects", "control", "joint", "joint pixels", "dreamer", "warp", "video", "navigation"]
)
def test_every_world_model_encodes_clips_and_rolls_out_actions(name, tmp_path, tiny):
    recipe, settings = tiny_run(name, tmp_path / "data", tiny, None)
    run = dreamloom.train(recipe, settings | {"eval.kind": "none"}, tmp_path / "run", progress=False)
    env = run.make_vector_env(2)
    env.action_space.seed(0)
    actions = np.stack([env.action_space.sample() for _ in range(3)], 1)
    frames = [env.reset(seed=0)[0], *(env.step(each)[0] for each in actions.swapaxes(0, 1)[:2])]
    clips = tree_map(lambda *each: np.stack(each, 1), *frames)
    start = run.encode(clips, actions[:, :2])
    alone = run.encode(tree_map(lambda each: torch.tensor(each[1:]), clips), actions[1:, :2])
    torch.testing.assert_close(start.latents[1:], alone.latents, atol=1e-4, rtol=1e-4)

    is_discrete = actions.dtype.kind == "i"
    plan = torch.tensor(actions, requires_grad=not is_discrete)
    result = run.rollout(start, plan)
    assert result.latents.shape == start.latents.shape and result.rewards.shape == result.terminations.shape == (2, 3)
    shapes = {key: (2, 3, *field.shape) for key, field in run.ctx.spec.observations.items()}
    assert {key: value.shape for key, value in result.observations.items()} == shapes
    assert run.rollout(run.rollout(alone, plan[:1]), plan, decode=False).latents.shape == start.latents.shape
    if not is_discrete:
        assert torch.autograd.grad(result.latents.sum(), plan)[0].isfinite().all()

    latents = run.make_vector_env(2, latents=True)
    assert latents.reset(seed=0)[0].shape == start.latents[:, 0].shape
    assert latents.step(actions[:, 0])[0] in latents.observation_space
    given = latents.reset(options={"observation": frames[0]})[0]
    np.testing.assert_allclose(given, start.latents[:, 0], atol=1e-4)


def test_a_rollout_takes_the_environments_units_and_its_gradient_is_right(tmp_path):
    run = train_joint(tmp_path, {"agent.world_model_updates": 30, "eval.kind": "none"})
    start, env = run.encode(np.ones((1, 1, 1))), run.make_env()

    def reached(actions):
        torch.manual_seed(0)
        return run.rollout(start, actions).observations["observation"][:, -1].sum()

    plan = torch.full((1, 2, 1), 10.0, requires_grad=True)
    slope = (reached(plan + 0.005) - reached(plan - 0.005)) / 0.01
    assert torch.autograd.grad(reached(plan), plan)[0].sum().item() == pytest.approx(
        slope.item(), 0.2
    )  # Noise passes none.
    assert slope > 0.1 and env.reset(options={"observation": torch.ones(1)})[0] == pytest.approx(1, abs=1e-3)
    for call, message in (
        (lambda: run.encode(np.ones((2, 3, 1))), r"actions must be \[2, 2, ...\]"),
        (lambda: run.encode(np.ones((2, 3, 1)), np.ones((2, 3, 1))), r"begin with \[2, 3\]"),
        (lambda: run.encode(np.ones(3)), "2 leading axes"),
        (lambda: run.encode(np.ones((1, 1, 1)), text="left"), "takes no text"),
        (lambda: env.reset(options={"text": "left"}), "takes no text"),
        (lambda: run.rollout(start.latents, plan), "result of encode"),
        (lambda: run.rollout(start, plan * np.nan), "NaN"),
        (lambda: run.rollout(start, plan[:, :0]), "actions must be"),
        (lambda: run.rollout(start, torch.ones(1, 2, 3)), "actions must be"),
    ):
        with pytest.raises(UserError, match=message):
            call()


NESTED = spaces.Dict(top=spaces.Box(0, 255, (16, 16, 3), np.uint8), arm=spaces.Tuple([spaces.Discrete(3, start=1)]))


@pytest.mark.parametrize("action", [spaces.Discrete(4, start=-1), spaces.Dict(push=spaces.Box(2, 5, (2,)))])
def test_episodes_come_back_as_they_were_appended(tmp_path, action):
    observations, actions = [NESTED.sample() for _ in range(71)], [action.sample() for _ in range(70)]
    store, other = Episodes(tmp_path, NESTED, action), Episodes(tmp_path, NESTED, action)
    store.append(observations, actions, range(70), terminated=True, text="lift")
    other.append(*store[0]._replace(rewards=None, terminated=False))
    first, second = Episodes(tmp_path)
    for episode in (first, second):
        np.testing.assert_equal(episode.observations, layout.stack(NESTED, observations))
        torch.testing.assert_close(episode.actions, layout.stack(action, actions))
    assert (first.rewards.tolist(), *first[3:], *second[2:]) == ([*range(70)], True, "lift", None, False, "lift")
    outside = tree_map(lambda each: each + 9, first.actions)
    for episode in (first._replace(rewards=[1]), first._replace(actions=outside), (observations[1:], actions)):
        with pytest.raises(UserError, match="observations need"):
            store.append(*episode)
    with pytest.raises(UserError, match="another environment"):
        Episodes(tmp_path, NESTED, gym.spaces.Discrete(9))
    with pytest.raises(UserError, match="not an episode store"):
        Episodes(tmp_path / "absent")
    assert len(Episodes(tmp_path)) == 2
