"""The multi-view transformer and both autoencoders, on episodes that differ."""

import dataclasses

import numpy as np
import pytest
import torch
from clips import imported, write_json, write_robots, write_video
from helpers import CPU, prediction_scores, window_model
from pictures import write_encoder

from dreamloom.agents.conditions import EpisodeConditions, token_rays
from dreamloom.agents.imagined_env import ImaginedEnv, open_loop
from dreamloom.core.interfaces import LATENT, Prediction, real_key
from dreamloom.core.seeds import seeded
from dreamloom.core.spec import Field, Spec
from dreamloom.data.navigation import NavigationReplayBuffer
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.models.fields import FieldSlice, LatentLayout
from dreamloom.models.latent.autoencoder import SmallAutoencoder
from dreamloom.models.rae.autoencoder import RepresentationAutoencoder
from dreamloom.models.video.model import VideoTransformer
from dreamloom.nn.flow import Flow
from dreamloom.nn.image_metrics import ssim


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return imported(write_robots(tmp_path_factory.mktemp("robots") / "data", episodes=4))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


def stirred(module):
    """Many layers start at zero, and would pass any test."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def parts(store, encoder, kind="rae", context=3, flow=None):
    if kind == "rae":
        autoencoder = RepresentationAutoencoder(store.spec, 32, encoder, decoder_width=16, decoder_depth=1)
    else:
        autoencoder = SmallAutoencoder(store.spec, 24)
    replay = ReplayBuffer(
        store, CPU, encoder=autoencoder.encode, conditions=EpisodeConditions(autoencoder.layout, None)
    )
    sizes = {"hidden_size": (16, 32), "depth": (2, 1), "num_heads": (2, 2)}
    model = VideoTransformer(store.spec, autoencoder.layout, flow or Flow(num_steps=2), 0, 0.1, context, **sizes)
    return replay, stirred(autoencoder), stirred(model)


def window_at(replay, last, length):
    return replay.batch_at(np.array(last), length)


def predict_once(model, window, action):
    model = window_model(model.eval())
    return model.imagine(model.start(window), action)[0]


def test_mixed_episodes_are_padded_at_the_end_and_masked(store):
    batch = ReplayBuffer(store, CPU).observations(np.array([[1, 2], [17, 18], [33, 34]]))
    assert batch[real_key("front")].sum((2, 3, 4))[:, 0].tolist() == [16 * 32 * 3, 16 * 32 * 3, 16 * 24 * 3]
    assert batch[real_key("side")].any((1, 2, 3, 4)).tolist() == [True, False, True]
    np.testing.assert_array_equal(batch["front"][2, 1, :, :24], store.episode(2)["observation/front"][2])
    assert not batch["front"][2, :, :, 24:].any() and not batch["side"][1].any()


@pytest.mark.parametrize("kind", ["rae", "small"])
def test_padded_pixels_and_absent_cameras_change_no_loss_or_output(store, encoder, kind):
    def results(filling, also_real=False):
        with seeded(0):
            replay, autoencoder, model = parts(store, encoder, kind)
            rows, generator = np.array([[3, 4], [19, 20], [40, 41], [50, 51]]), torch.Generator().manual_seed(filling)

            def filled(values, real):
                other = (100 * torch.rand(values.shape, generator=generator)).to(values.dtype)
                return values.where(real & (not also_real), other)

            pairs = replay.observations(rows)
            pairs |= {key: filled(pairs[key], pairs[real_key(key)]) for key in store.spec.cameras}
            frames = {key: value.flatten(0, 1) for key, value in pairs.items()}
            autoencoder.calibrate(frames)
            found = [autoencoder.encode(frames), autoencoder.loss(pairs)[0]]
            window = window_at(replay, rows[:, 1], 3)
            real, acted = window.scene["real"][:, None], window.scene["acted"][:, None]
            window = window._replace(latents=filled(window.latents, real), actions=filled(window.actions, acted))
            loss = model.loss(window)[0]
            (loss + found[1]).backward()
            prediction = predict_once(model, window, filled(torch.ones(4, 2), acted[:, 0]))
            gradients = [each.grad for module in (autoencoder, model) for each in module.parameters()]
            assert all(each is not None for each in gradients)  # or data-parallel training would hang
            return [
                *found,
                loss,
                prediction.latent,
                prediction.termination,
                torch.cat([each.flatten() for each in gradients]),
            ]

    one = results(1)
    torch.testing.assert_close(one, results(2), rtol=0, atol=0)
    assert not any(torch.equal(*pair) for pair in zip(one, results(2, also_real=True), strict=True))


def test_a_prediction_does_not_depend_on_what_else_is_in_the_batch_or_the_spec(store, encoder):
    replay, _, model = parts(store, encoder, flow=Flow(num_steps=1))
    window = window_at(replay, [20, 5], 3)  # The first has no side camera.
    together = predict_once(model, window, torch.ones(2, 2)).latent
    with torch.no_grad():
        model.places[0, 8:] += 5  # the side camera's tokens
    changed = predict_once(model, window, torch.ones(2, 2)).latent
    torch.testing.assert_close(changed[0], together[0])
    assert not together[0, 8:].any() and not torch.allclose(changed[1, :8], together[1, :8])  # Views do attend.


@pytest.mark.parametrize(("context", "prediction"), [(1, "x"), (3, "x"), (4, "velocity")])
def test_cached_rollouts_equal_reading_the_whole_history_again(store, encoder, context, prediction):
    replay, _, model = parts(store, encoder, context=context, flow=Flow(prediction, num_steps=2))
    window, actions = window_at(replay, [5, 17, 40], context), torch.randn(3, 7, 2)
    model.eval().change_sums.uniform_(0.5, 1)
    with seeded(0):
        cached = open_loop(window_model(model), window_model(model).start(window), actions)[LATENT]
    frames, taken, seen, real = window.latents, window.actions, window.mask, window.scene["real"][:, None]
    with seeded(0):
        for action in actions.unbind(1):
            taken = torch.cat([taken, action[:, None]], 1)
            hidden, last = model._read(frames, taken, seen, window.scene)[0][:, -1:], frames[:, -1:]
            change = model.flow.sample(model._denoiser(hidden, last, real), torch.randn_like(last))
            frames, seen = (
                torch.cat([frames, (last + change * model.scale) * real], 1),
                torch.cat([seen, seen[:, -1:]], 1),
            )
    torch.testing.assert_close(cached, frames[:, context:], atol=2e-4, rtol=1e-4)


def test_time_is_causal_and_each_frame_has_its_own_noise_level(store, encoder):
    replay, _, model = parts(store, encoder)
    window, levels = window_at(replay, [8], 6), []
    model.time.register_forward_hook(lambda module, inputs, output: levels.append(inputs[0]))
    model.loss(window)
    assert len(levels[0].unique()) == 5
    frames, later = window.latents[:, :-1], window.latents[:, :-1].clone()
    later[:, 3] += 1
    one, other = (model._read(each, window.actions, window.mask[:, :-1], window.scene)[0] for each in (frames, later))
    assert [torch.equal(one[:, t], other[:, t]) for t in range(5)] == [True, True, True, False, False]


def test_an_imagined_episode_restarts_with_its_first_cache(store, encoder):
    replay, _, model = parts(store, encoder, flow=Flow(num_steps=1))
    torch.nn.init.constant_(model.eval().outcome.network[1].bias, -50)
    model = window_model(model)
    start = model.start(window_at(replay, [5], 3))
    env = ImaginedEnv(model, model.imagine, store.spec.action, lambda: start, horizon=2)
    env.reset()
    latents = [env.step(torch.ones(1, 2)).observation[LATENT] for _ in range(5)]
    torch.testing.assert_close(latents[:2], latents[3:], atol=1e-5, rtol=1e-4)


def test_rays_stay_right_after_resizing_and_padding(tmp_path):
    """A marker is filmed where a known point projects. The ray of the token that shows it passes through that point."""
    rotation, origin = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0.0]]), np.array([1, 2, 3.0])
    intrinsics, pixel = np.array([[90, 0, 70], [0, 110, 25], [0, 0, 1.0]]), np.array([103.5, 39.5, 1])
    point = origin + 4 * rotation @ np.linalg.inv(intrinsics) @ pixel
    frame = np.zeros((64, 128, 3), np.uint8)
    frame[32:48, 96:112] = 255
    write_video(tmp_path / "data/a/eye.mp4", [frame] * 2)
    write_video(tmp_path / "data/b/eye.mp4", np.zeros((2, 64, 64, 3), np.uint8))
    stated = {"intrinsics": intrinsics.tolist(), "camera_to_world": np.column_stack([rotation, origin]).tolist()}
    write_json(tmp_path / "data/a/calibration.json", {"eye": stated})
    store = imported(tmp_path / "data", "training.image_size=32")
    padded = ReplayBuffer(store, CPU).observations(np.array([0]))["eye"][0, ..., 0]
    assert padded.shape == (32, 32) and store.field_shapes(0)["eye"] == (16, 32, 3)
    layout = LatentLayout(store.spec, (64, 1), {"eye": FieldSlice(0, 64, (8, 8))})
    brightest = padded.float().view(8, 4, 8, 4).mean((1, 3)).argmax()
    direction, moment = token_rays(layout, store.metadata(0)["calibration"])[brightest].double().numpy().reshape(2, 3)
    np.testing.assert_allclose(direction, (point - origin) / np.linalg.norm(point - origin), atol=1e-5)
    np.testing.assert_allclose(np.cross(point, direction), moment, atol=1e-4)
    assert not token_rays(layout, store.metadata(1)["calibration"]).any()


def test_jumps_by_hand(tmp_path):
    store = EpisodeStore.create(tmp_path, Spec({}, Field("vector", (3,))))
    poses = np.array([[0, y, np.pi / 2] for y in range(9)] + [[-3, 8, -np.pi]])
    store.append({"pose": poses, "action": np.zeros((10, 3), np.float32), "reward": np.zeros(10, np.float32)})
    bounds = {"action": {"low": [-8, -8, -np.pi, 1], "high": [8, 8, np.pi, 5]}}
    jumps = NavigationReplayBuffer(
        store, CPU, dataclasses.replace(store.spec, action=Field("vector", (4,)), spaces=bounds), 2
    )
    expected = [[4 / 8, 0, 0, 0.5], [1 / 8, 3 / 8, 0.5, -0.5]]
    np.testing.assert_allclose(jumps.actions_between(np.array([[3, 7, 9]]))[0], expected, atol=1e-6)
    rows, mask = jumps._sample_rows(500, 3)
    assert set(np.diff(rows)[mask[:, :-1]]) == {1, 2, 3, 4, 5} and rows.min() == 0


class Dim:
    """Predicts every camera 10 levels too bright, and puts rubbish in the padding."""

    context = 1

    def encode(self, observation):
        return torch.zeros(len(observation["a"]), 1, 1)

    def decode(self, latents):
        pictures = torch.full((len(latents), 12, 24, 1), 110, dtype=torch.uint8)
        return {"a": pictures.index_fill(2, torch.arange(12, 24), 0 if len(latents) % 2 else 255), "b": pictures + 10}

    def predict(self, latents, actions):
        return Prediction(latents[:, -1], None, None)


def test_scores_count_only_real_pixels_and_cameras(tmp_path):
    spec = Spec(dict.fromkeys("ab", Field("image", (12, 24, 1))), Field("vector", (0,)))
    store, nothing = (
        EpisodeStore.create(tmp_path, spec),
        {"action": np.zeros((9, 0), np.float32), "reward": np.zeros(9)},
    )
    for widths in ({"a": 12}, {"a": 12, "b": 24}):
        store.append({f"observation/{k}": np.full((9, 12, w, 1), 100, np.uint8) for k, w in widths.items()} | nothing)
    scores = prediction_scores(store, Dim(), 2, 14, 7, {"ssim": ssim})
    a, b = 20 * np.log10(255 / np.array([10, 20]))
    assert scores["horizons"] == [1, 2, 4, 7] and "psnr_shuffled_actions" not in scores
    assert scores["cameras"]["a"]["psnr_by_horizon"] == pytest.approx([a] * 4, abs=1e-3)
    assert scores["psnr"] == pytest.approx((2 * a + b) / 3, abs=1e-3)
    assert scores["cameras"]["a"]["ssim"] == pytest.approx(2 * 100 * 110 / (100**2 + 110**2), abs=1e-4)


def test_the_running_scale_is_updated_in_place(store, encoder):
    """A CUDA graph keeps reading the tensor that it was recorded with."""
    replay, _, model = parts(store, encoder)
    recorded, before = model.change_sums, model.change_sums.clone()
    model.train().loss(window_at(replay, [5], 4))[0].backward()
    assert model.change_sums is recorded and not torch.equal(recorded, before)
