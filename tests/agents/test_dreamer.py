"""The algorithm `dreamer` with the model `rssm`, through the interfaces that users call."""

import functools

import numpy as np
import pytest
import torch
import toys
from clips import write_robots
from helpers import TINY_DREAMER, assert_same_run, final_scores, last_state, learned, metrics, train_dreamer
from test_resume import crash

import dreamloom
from dreamloom import NonFiniteError, UserError
from dreamloom.agents.algorithms.dreamer import Dreamer
from dreamloom.agents.evaluation.prediction import reconstruct
from dreamloom.cli.export import export
from dreamloom.cli.record import record
from dreamloom.core.turns import take_turns
from dreamloom.training.loop import Interrupted, Loop

LEARNING = {
    "stage_2.params": {"size": "1m", "width": 64, "recurrent": 64, "classes": 2, "channels": 4, "length": 4},
    "stage_2.training.optimizer.lr": 8e-3,
    "policy.params.width": 32,
    "policy.training.optimizer.lr": 3e-3,
    "training.batch_size": 32,
    "training.ema_decay": 0.8,
    "agent.gamma": 0.5,
    "agent.horizon": 1,
    "agent.entropy_weight": 0.03,
    "eval.episodes": 16,
}
OFFLINE = {key: value for key, value in TINY_DREAMER.items() if not key.startswith(("env.", "agent.warmup", "agent.r"))}


@pytest.fixture(scope="module")
def dot(tmp_path_factory):
    return train_dreamer(tmp_path_factory.mktemp("dot"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return train_dreamer(tmp_path_factory.mktemp("mixed"), {"env.id": "toys:EveryKind-v0"})


@pytest.mark.parametrize(("env", "random", "least"), [("Bands", 5, 8), ("Slider", -20, -10)])
def test_it_learns_from_pixels_and_with_continuous_actions(tmp_path, env, random, least):
    settings = {"env.id": f"toys:{env}-v0", "env.steps": 1300, "agent.warmup_steps": 800, "agent.round_steps": 100}
    scores = final_scores(train_dreamer(tmp_path, LEARNING | settings | {"agent.replay_ratio": 56}))
    assert scores["random_return_mean"] < random and scores["return_mean"] > least


def test_each_step_is_replayed_at_the_ratio(dot):
    state, frames = last_state(dot.path), 4 * 6
    assert state["world_model"]["updates"] == state["policy"]["updates"] == (80 - 40) * 6 // frames
    assert {"frames", "dynamics", "critic", "actor", "policy_grad_norm"} <= metrics(dot.path, "world_model")[-1].keys()


def test_a_reconstruction_is_drawn_from_the_state_that_has_seen_the_frames_before(dot):
    replay, model = dot.ctx.stored_replay(dot.agent), dot.agent.world_model
    (row,) = np.flatnonzero(replay.episode_step == 3)[:1]
    rows = replay.rows(np.array([row]), 4)[0][0]
    frames, actions, state = replay.observations(rows), replay.arrivals(rows)[0], model.initial_state(1, {})
    for t in range(4):
        seen = {key: value[[t]] for key, value in frames.items()}
        state = model.observe(state, seen, actions[[t]] * (t > 0))
    (drawn,), (alone,) = reconstruct(dot.agent, replay, rows[-1:], seen).values(), dot.agent.reconstruct(seen).values()
    assert torch.equal(drawn, *model.decode(state).values()) and not torch.equal(drawn, alone)


def test_every_kind_of_field_and_action_is_simulated_inside_its_space(mixed):
    env, policy = mixed.make_env(), mixed.make_policy()
    observation = env.reset(seed=0)[0]
    for _ in range(3):
        assert (action := policy(observation)) in toys.MIXED_ACTION
        assert (observation := env.step(action)[0]) in toys.EVERY_KIND
    assert {"frames", "vectors", "categories", "grids"} <= metrics(mixed.path, "world_model")[-1].keys()


def test_a_forbidden_action_is_never_taken(tmp_path, monkeypatch):
    loss, seen = Dreamer._actor_loss, []

    def watched(self, imagined, actions, allowed, *others):
        seen.append((allowed.gather(2, actions).all(), allowed.all()))
        return loss(self, imagined, actions, allowed, *others)

    monkeypatch.setattr(Dreamer, "_actor_loss", watched)
    train_dreamer(tmp_path, {"env.id": "toys:Turnstile-v0"})  # The environment asserts it of the real steps.
    assert all(obeyed for obeyed, _ in seen) and not all(everything for _, everything in seen)


def test_the_export_has_both_onnx_files_and_simulates(mixed, tmp_path, caplog):
    files = export(mixed.path, tmp_path / "export", starting_frames=True, trust_code=True)
    assert {"policy.onnx", "world_model.onnx"} <= {file.name for file in files} and "differs" not in caplog.text
    env = dreamloom.load(tmp_path / "export", trust_code=True).make_env()
    assert env.reset(seed=0)[0] in env.observation_space


def test_it_resumes_exactly_from_the_middle_of_a_round(tmp_path, monkeypatch):
    settings, crashes = {"env.steps": 160, "agent.round_steps": 60, "agent.replay_ratio": 3}, 0
    while not crash(monkeypatch, tmp_path / "broken", settings, after=14, save_at=11, train=train_dreamer):
        crashes += 1
    assert crashes >= 3
    assert_same_run(train_dreamer(tmp_path / "whole", settings).path, tmp_path / "broken")


def test_a_nan_is_named_and_the_last_checkpoint_resumes(dot, tmp_path, monkeypatch):
    loss = Dreamer._actor_loss

    def diverging(self, *arguments):
        actor, entropy = loss(self, *arguments)
        return actor * (torch.nan if self.position.round == 2 else 1), entropy

    with monkeypatch.context() as patch, pytest.raises(NonFiniteError, match="first in its 'actor' term"):
        patch.setattr(Dreamer, "_actor_loss", diverging)
        train_dreamer(tmp_path)
    assert_same_run(dot.path, train_dreamer(tmp_path).path)


def test_runs_that_take_turns_equal_those_alone(dot, tmp_path, monkeypatch):
    order, tick = [], Loop.tick
    monkeypatch.setattr(Loop, "tick", lambda loop: (order.append(loop.config.global_seed), tick(loop)))
    jobs = [functools.partial(train_dreamer, tmp_path / str(n), {"training.global_seed": n}) for n in (1, 0, 2)]
    runs = take_turns(jobs, 2)
    assert np.count_nonzero(np.diff(order)) > 15 and [run.config.training.global_seed for run in runs] == [1, 0, 2]
    assert_same_run(dot.path, runs[1].path)


def test_when_one_run_fails_the_other_saves_and_stops(dot, tmp_path):
    stopped = []

    def healthy():
        with pytest.raises(Interrupted):
            train_dreamer(tmp_path / "healthy")
        stopped.append(last_state(tmp_path / "healthy")["env_steps"])

    with pytest.raises(UserError, match="Missing"):
        take_turns([healthy, lambda: train_dreamer(tmp_path / "other", {"env.id": "Missing-v0"})], 2)
    assert 40 < stopped[0] < 80
    assert_same_run(dot.path, train_dreamer(tmp_path / "healthy").path)


def test_it_learns_offline_from_random_play(tmp_path):
    record("toys:Bands-v0", tmp_path / "episodes", ["env.steps=1000"], None, None, False)
    settings = {"dataset.data_dir": str(tmp_path / "episodes"), "training.epochs": 1, "agent.world_model_updates": 200}
    run = dreamloom.train("dreamer", OFFLINE | LEARNING | settings, tmp_path / "run", progress=False, trust_code=True)
    assert final_scores(run)["return_mean"] > 8


def test_videos_without_actions_train_the_model_alone(tmp_path):
    settings = {key: value for key, value in OFFLINE.items() if not key.startswith(("policy", "eval.noop"))}
    settings |= {"dataset.data_dir": str(write_robots(tmp_path / "data", episodes=4, length=7))}
    run = dreamloom.train(
        "dreamer", settings | {"training.epochs": 1, "agent.world_model_updates": 2}, tmp_path / "run"
    )
    assert run.policy is None and run.sample().ndim == 5


def test_fine_tuning_starts_from_the_weights_and_plays_with_them(dot, tmp_path):
    weights = {"stage_2.ckpt": str(dot.path), "policy.ckpt": str(dot.path), "agent.replay_ratio": 0.01}
    tuned = train_dreamer(tmp_path, weights, trust_code=True)
    for name in ("world_model.{}.dynamics.action.weight", "policy.{}.actor.1.weight"):
        assert learned(tuned.path)[name.format("model")].equal(learned(dot.path)[name.format("ema")])
    assert metrics(tuned.path, "stage/collect") and not metrics(tuned.path, "stage/explore")


def test_the_model_also_trains_under_another_algorithm(tmp_path):
    settings = {"stage_2.target": "rssm", "stage_2.params": TINY_DREAMER["stage_2.params"], "env.id": "toys:Slider-v0"}
    run = dreamloom.train("control", settings | {"env.steps": 400, "eval.episodes": 1}, tmp_path, smoke=True)
    losses = [row["vectors"] for row in metrics(run.path, "world_model")]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stage_2.params.size": "7m"}, "stage_2.params.size.*1m"),
        ({"agent.policy_updates": 5}, "does not use agent.policy_updates"),
        ({"agent.world_model_updates": 5}, "does not use agent.world_model_updates"),
        ({"policy.target": "actor_critic"}, "policy.target=dreamer"),
        ({"stage_2.target": "joint"}, "stage_2.target=rssm"),
        ({"agent.replay_ratio": 0}, "agent.replay_ratio"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        dreamloom.train("dreamer", {"env.id": "toys:Dot-v0"} | overrides, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_compiled_parts_have_no_graph_break_and_compile_once(dot, tmp_path, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda part, **options: compile(part, backend=backend, fullgraph=True, **options)
    )
    compiled = train_dreamer(tmp_path, {"training.compile": True})
    assert len(graphs) == 6
    first = [metrics(run.path, "world_model")[0] for run in (dot, compiled)]
    assert first[1]["frames"] == pytest.approx(first[0]["frames"], rel=0.02)
