"""`data label`: latent actions, their relabelling, and rewards from a goal picture."""

import numpy as np
import pytest
import torch
from clips import bar, train_warp, write_json, write_video
from helpers import cli
from PIL import Image
from serving import client, serving
from test_warp import texture

from dreamloom.cli.label import relabelled
from dreamloom.core.spec import Field
from dreamloom.data.store import EpisodeStore

BRIEF = ("training.epochs=1", "agent.world_model_updates=2")


def test_a_latent_action_gets_the_commonest_or_the_mean_true_action():
    latent, examples, discrete = np.array([0, 0, 0, 1, 1, 2]), np.arange(4), Field("discrete", (1,), (3,))
    features = discrete.features(torch.tensor([[2], [1], [2], [0]]))
    assert relabelled(latent, examples, features, discrete).ravel().tolist() == [2, 2, 2, 0, 0, 2]
    means = relabelled(latent, examples, torch.tensor([[0.0], [0.25], [0.5], [-0.75]]), Field("vector", (1,)))
    assert means.ravel().tolist() == [0.25, 0.25, 0.25, -0.75, -0.75, 0]


@pytest.mark.slow
def test_one_labelled_video_names_the_moves_in_the_others(tmp_path):
    random, moves = np.random.default_rng(0), []
    for number in range(4):
        scene = (255 * texture(random, (16, 128))[0].movedim(0, 2)).byte().numpy()
        moves.append(random.integers(3, size=24))
        places = 48 + 2 * np.cumsum([0, *(moves[-1] - 1)])
        write_video(tmp_path / f"data/{number}.mp4", [scene[:, x : x + 32] for x in places])
    write_json(tmp_path / "data/0.json", {"action": moves[0].tolist()})
    arguments = ["--actions", 4, "training.epochs=1", "agent.world_model_updates=40"]
    cli("data", "label", tmp_path / "data", "--out", tmp_path / "out", *arguments, check=True)
    store = EpisodeStore(tmp_path / "out")
    right = np.array([store.episode(number)["action"][1:, 0] for number in range(4)]) == moves
    assert right[0].all() and right[1:].mean() > 0.9
    assert [each.get("model_labelled") for each in store.all_metadata()] == [None, *[["action"]] * 3]


@pytest.mark.slow
def test_a_plain_video_gets_keys_and_rewards_toward_a_goal(tiny, tmp_path):
    encoder, path = tiny["stage_1.params.encoder_name"], tmp_path / "data/a.mp4"
    write_video(path, [bar(n / 40, (16, 32)) for n in range(40)])
    Image.fromarray(bar(20 / 40, (16, 32))).save(tmp_path / "goal.png")
    arguments = ["--goal", tmp_path / "goal.png", f"features.encoder_name={encoder}", *BRIEF]
    cli("data", "label", path, "--out", tmp_path / "out", *arguments, check=True)
    assert EpisodeStore(tmp_path / "out").episode(0)["reward"][1:].argmax() + 1 == pytest.approx(20, abs=1)
    run = train_warp(tmp_path / "run", tmp_path / "out", encoder, {"agent.policy_updates": 1})
    assert run.make_env().action_space.n == 9 and run.policy is not None
    with serving(run) as address, client(address) as player:
        assert player.ask("advance", action=[8])["step"] == 1


def test_bad_input_is_named_and_writes_nothing(tmp_path):
    path = write_video(tmp_path / "data/a.mp4", range(5))
    write_json(tmp_path / "data/a.json", {"action": [0, 1, 0, 1]})
    for arguments, message in [([], "has actions already"), (["--goal", path], "cannot be read as a picture")]:
        result = cli("data", "label", path.parent, "--out", tmp_path / "out", *arguments)
        assert result.returncode == 2 and message in result.stderr and not (tmp_path / "out").exists()


def test_a_labelled_store_keeps_its_environment_and_earlier_marks(tiny, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "goal.png")
    goal = ["--goal", tmp_path / "goal.png", f"features.encoder_name={tiny['stage_1.params.encoder_name']}"]
    cli("data", "record", "toys:Dot-v0", "env.steps=6", "--out", tmp_path / "played", check=True)
    cli("data", "label", tmp_path / "played", *goal, "--out", tmp_path / "rewarded", check=True)
    assert EpisodeStore(tmp_path / "rewarded").origin["env"]["id"] == "toys:Dot-v0"
    cli("data", "label", write_video(tmp_path / "data/a.mp4", range(5)), *BRIEF, "--out", tmp_path / "a", check=True)
    cli("data", "label", tmp_path / "a", *goal, "--out", tmp_path / "b", check=True)
    assert EpisodeStore(tmp_path / "b").metadata(0)["model_labelled"] == ["action", "reward"]
