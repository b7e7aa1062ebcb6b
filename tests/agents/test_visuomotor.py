"""Cloning from a camera: new scenes, instructions, and the held-out action error."""

import numpy as np
import pytest
import torch
from clips import warp_settings
from gymnasium import spaces
from pictures import write_text_encoder

import dreamloom
from dreamloom.agents.policies import visuomotor
from dreamloom.core.spec import Field
from dreamloom.report.diagnosis import diagnose
from dreamloom.report.scores import describe_scores

SIDE, COLOURS = 24, {"red": (255, 0, 0), "green": (0, 255, 0)}
CAMERA, PLANE = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), spaces.Box(-1, 1, (2,), np.float32)


def scene(random):
    """Return a frame with a square of each colour, and where each lies."""
    frame, corners = np.full(CAMERA.shape, 60, np.uint8), random.integers(SIDE - 3, size=(2, 2))
    for (row, column), colour in zip(corners, COLOURS.values(), strict=True):
        frame[row : row + 4, column : column + 4] = colour
    return frame, dict(zip(COLOURS, np.float32(corners / 10 - 1), strict=True))


def clone(folder, tiny, episodes, action_of, overrides):
    store, random = dreamloom.Episodes(folder / "data", CAMERA, PLANE), np.random.default_rng(0)
    for number in range(episodes):
        frame, places = scene(random)
        action, text = action_of(places, list(COLOURS)[number % 2], random)
        store.append([frame] * 3, [action] * 2, text=text)
    settings = warp_settings(folder / "data", tiny["stage_1.params.encoder_name"]) | {"training.image_size": SIDE}
    settings |= {"policy.params": {"chunk": 1, "executed": 1, "frames": 1, "width": 48, "depth": 1, "channels": 16}}
    settings |= {"agent.world_model_updates": 0, "policy.training.batch_size": 32, "training.epochs": 2}
    return dreamloom.train("clone", settings | overrides, folder / "run", progress=False)


@pytest.mark.parametrize("side", [16, 40, 64, 160])
def test_augmentation_moves_a_frame_by_less_than_a_stride(side, monkeypatch):
    monkeypatch.setattr(visuomotor, "TINT", 0)
    encoder, frames = visuomotor.Keypoints(Field("image", (side, side, 3)), 4, 2, 0, 1.0), torch.zeros(2, side, side, 3)
    frames[:, 7, 9, 1] = 255
    torch.manual_seed(0)
    moves = torch.stack([encoder._augmented(frames).nonzero()[1] for _ in range(60)]) - torch.tensor([1, 7, 9, 1])
    assert not moves[:, [0, 3]].any() and moves.abs().max() <= encoder.stride // 2
    assert len(moves[:, 1].unique()) == len(moves[:, 2].unique()) == encoder.stride


@pytest.mark.slow
def test_a_clone_points_at_the_named_square_in_new_scenes(tmp_path, tiny):
    torch.manual_seed(0)
    text = {"conditioning.text_encoder.model_name": write_text_encoder(tmp_path / "text")}
    run = clone(tmp_path, tiny, 120, lambda places, name, _: (places[name], name), text | {"agent.policy_updates": 250})
    policy, random, errors = run.make_policy(), np.random.default_rng(1), []
    for name in [*COLOURS] * 10:
        frame, places = scene(random)
        policy.reset(text=name)
        errors.append(np.linalg.norm(policy(frame) - places[name]))
    assert np.median(errors) < 0.25  # The other square is about 1 away.
    assert run.scores["heldout_action_error"] < 0.3 * run.scores["heldout_action_error_mean_action"]
    assert run.scores["heldout_action_error_last_action"] == 0


@pytest.mark.slow
def test_a_clone_of_random_actions_is_reported_as_memorising(tmp_path, tiny):
    settings = {"agent.policy_updates": 150, "policy.params.augmentation": 0, "dataset.heldout": 0.4}
    run = clone(tmp_path, tiny, 16, lambda places, name, random: (random.uniform(-1, 1, 2), ""), settings)
    assert run.scores["training_action_error"] < 0.3 < 1 < run.scores["heldout_action_error"]
    assert "memorise" in describe_scores(run.scores, run.path) and "memorise" in (run.path / "report.html").read_text()
    assert dreamloom.load(run.path, ["eval.checkpoint=best"]).evaluate()["selected_by"] == "heldout_action_error"


@pytest.mark.parametrize(("training", "heldout", "warns"), [(0.05, 0.9, True), (0.05, 0.2, False), (0.8, 0.95, False)])
def test_memorising_is_losing_most_of_the_gain_over_a_trivial_policy(training, heldout, warns):
    scores = {"training_action_error": training, "heldout_action_error": heldout}
    scores |= {"heldout_action_error_mean_action": 1.0, "heldout_action_error_last_action": 1.5}
    assert (diagnose(scores, []) is not None) == warns


@pytest.mark.slow
def test_both_losses_compile_without_a_break(tmp_path, tiny, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile(f, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)
    )
    settings = {"agent.world_model_updates": 2, "agent.policy_updates": 2, "eval.kind": "none"}
    clone(tmp_path, tiny, 6, lambda places, name, _: (places["red"], ""), settings | {"training.compile": True})
    assert len(graphs) == 2
