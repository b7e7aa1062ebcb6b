"""RAEv2's weights, latents and navigation data, on tiny models in its layouts."""

import json
import os
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import last_state
from pictures import numbered, write, write_encoder
from raev2_files import (
    SIZES,
    decoder_weights,
    dinov3_weights,
    transformer_weights,
    values,
    write_config,
    write_release,
    write_walks,
)

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.config.schema import (
    DatasetConfig,
    DatasetParams,
    GuidanceConfig,
    GuidanceRange,
    InternalGuidanceRange,
    OptimizerConfig,
    RepaConfig,
    UpdateConfig,
)
from dreamloom.datasets.images.sets import ImageSet, SkippedFiles
from dreamloom.models.rae.ddt import DecoupledTransformer
from dreamloom.models.rae.generator import Condition, ConditionSpec, NoisyBatch
from dreamloom.models.rae.raev2_weights import convert_ddt
from dreamloom.nn.flow import Flow
from dreamloom.nn.pretrained.vision import IMAGENET, VisionEncoder, normalise
from dreamloom.training.migrations import upgrade_checkpoint
from dreamloom.training.optim import make_optimizer


@pytest.fixture
def release(tmp_path, tiny):
    return write_release(tmp_path, tiny["stage_1.params.encoder_name"])


@pytest.mark.parametrize(
    ("kind", "patch", "prediction", "loss", "sampled"),
    [
        ("label", 1, "x", 888.411, [-1.3814, 2.58, 1.6761, -0.4146, 0.7574, 0.6567]),
        ("text", 2, "velocity", 8.36922, [-0.1073, -5.329, -3.5528, 4.9358, -3.2376, -5.9114]),
        ("nwm", 1, "x", 645.061, [-0.7708, 1.2489, 2.136, -0.6187, 0.0255, 1.0957]),
    ],
)
def test_the_transformer_computes_what_raev2_does(kind, patch, prediction, loss, sampled):
    """The numbers are from RAEv2's own model, loss and sampler. Some of the times lie below `t_eps`."""
    spec = ConditionSpec(kind, 10 if kind == "label" else 16, 4, 8 if kind == "label" else 4)
    flow = Flow(prediction, shift=0.05, num_steps=3)
    model = DecoupledTransformer(
        (4, 4), (16, 3), flow, spec, RepaConfig(), patch_size=patch, base_model_coeff=0.3, **SIZES
    ).requires_grad_(False)
    model.load_state_dict(convert_ddt(transformer_weights(kind, patch, 3), model, "The file"))
    given, noise = torch.tensor([True, True]), 4 * values("noise", 2, 16, 3)
    condition = {
        "label": Condition(given, torch.tensor([7, 0])),
        "text": Condition(given, values("text", 2, 3, 16), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool()),
        "nwm": Condition(given, values("frames", 2, 2, 16, 3), move=values("move", 2, 4)),
    }[kind]
    batch = NoisyBatch(values("x", 2, 16, 3), condition, noise, torch.tensor([0.04, 0.6])[:, None, None])
    assert model.loss(batch)[0].item() == pytest.approx(loss, rel=1e-4)
    guidance = GuidanceConfig(GuidanceRange(2.0), InternalGuidanceRange(1.5, 0.05, 1.0, 0.7))
    assert model.sample(noise, condition, guidance)[:, 6].flatten().tolist() == pytest.approx(sampled, abs=2e-3)


@pytest.mark.parametrize("family", ["Dinov2Config", "SiglipVisionConfig"])
def test_tokens_follow_raev2_only_by_its_convention(tmp_path, family):
    name, images = write_encoder(tmp_path, family), torch.rand(1, 3, 20, 20)
    ours, theirs, by_hand = (VisionEncoder(name, "key", raev2) for raev2 in (False, True, False))
    assert ours.fingerprint != theirs.fingerprint
    model, pixels = by_hand.model, F.interpolate(normalise(images, IMAGENET), 16, mode="bicubic")
    if family == "Dinov2Config":
        table = model.embeddings.position_embeddings
        small = F.interpolate(table[:, 1:].mT.unflatten(2, (4, 4)), 2, mode="bicubic", antialias=True)
        table.data = torch.cat([table[:, :1], small.flatten(2).mT], 1)
        model.layernorm = torch.nn.LayerNorm(16, elementwise_affine=False)
        expected = model(pixels).last_hidden_state[:, 1:]
    else:
        for each in (model, theirs.model, ours.model):
            getattr(each, "vision_model", each).post_layernorm.weight.copy_(torch.arange(16.0))
        expected = model(pixels, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(theirs.tokens(images, [1], (2, 2))[0], expected, atol=1e-4, rtol=1e-4)
    assert (ours.tokens(images, [1], (2, 2))[0] - expected).abs().max() > 0.1


@pytest.mark.parametrize("name", ["dinov3-vit-l16", "{folder}", "{file}"])
def test_dinov3_s_original_file_gives_the_tokens_of_its_own_code(tmp_path, name):
    torch.save(dinov3_weights(), file := tmp_path / "dinov3_vitl16_pretrain_lvd1689m-8aa4cbdd.pth")
    encoder = VisionEncoder(name.format(folder=tmp_path, file=file), "key", True, str(tmp_path))
    (tokens,) = encoder.tokens(values("image", 1, 3, 32, 48) + 0.5, [1])
    assert tokens[0, 4, :4].tolist() == pytest.approx([0.5561, 1.3837, 0.7953, 0.2881], abs=1e-4)


def test_an_encoder_file_that_is_unsafe_ambiguous_or_incomplete_is_refused(tmp_path):
    torch.save(dinov3_weights() | {"extra": Payload(tmp_path / "called")}, tmp_path / "unsafe.pth")
    torch.save(decoder_weights(), tmp_path / "other.pth")
    torch.save({key: value for key, value in dinov3_weights().items() if "ls2" not in key}, tmp_path / "cut.pth")
    messages = {"unsafe.pth": "only a state dict", "other.pth": "no DINOv3", "cut.pth": "lack 2", "": "could mean"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            VisionEncoder(str(tmp_path / name), "key")
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_an_optimiser_state_from_before_the_frequencies_trained_keeps_its_parameters(optimizer):
    model = DecoupledTransformer((2, 2), (4, 3), Flow(), ConditionSpec("nwm"), RepaConfig(), **SIZES)
    config = UpdateConfig(optimizer=OptimizerConfig(optimizer))
    earlier = [each for name, each in model.named_parameters() if "frequencies" not in name]
    old, new = make_optimizer(earlier, config), make_optimizer(list(model.parameters()), config)
    for each in earlier:
        each.grad = torch.randn_like(each)
    old.step()
    state = {"model": model.state_dict(), "optimizer": old.state_dict()["state"]}
    moments = upgrade_checkpoint({"generator": state}, 1)["generator"]["optimizer"]
    new.load_state_dict(new.state_dict() | {"state": {int(index): entry for index, entry in moments.items()}})
    assert len(new.state) == len(earlier) == len(list(model.parameters())) - 2
    torch.testing.assert_close([new.state[each] for each in earlier], [old.state[each] for each in earlier])


def test_a_sampling_config_samples_without_data_or_an_encoder_and_exports(tmp_path, release):
    file = write_config(tmp_path, release, {"stage_1.params.encoder_name": write_encoder(tmp_path / "encoder")})
    (tmp_path / "encoder" / "model.safetensors").unlink()
    run = dreamloom.load(file)
    images = run.sample(2, label=7)
    assert torch.equal(run.world_model.condition.table, transformer_weights()["ctx_embedder.embedding_table.weight"])
    assert images.shape == (2, 32, 32, 3) and (images != run.sample(2, label=8)).any()
    assert (images != dreamloom.load(file, ["guidance.ig.scale=1"]).sample(2, label=7)).any()
    export(file, tmp_path / "export")
    (tmp_path / "checkpoint.pt").unlink()
    assert (dreamloom.load(tmp_path / "export").sample(2, label=7) == images).all()


def test_a_decoder_is_evaluated_from_its_config_or_fine_tuned(tmp_path, release, tiny):
    """Without a statistics file, the latents are the encoder's tokens."""
    whole = {f"decoder.{name}": value for name, value in decoder_weights().items()} | {"encoder.x": torch.zeros(1)}
    torch.save({"ema": whole}, tmp_path / "stage1.pt")
    file = {key: release[key] for key in ("stage_1", "training")}
    changes = {"eval.datasets.a": {"data_dir": tiny["dataset.data_dir"], "metrics": ["psnr"]}}
    changes |= {"stage_1.params.normalization_stat_path": None}
    run = dreamloom.load(path := write_config(tmp_path, file, changes))
    scores, image = run.evaluate(), torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(run.autoencoder.encode({"image": image}), run.autoencoder.views["image"].tokens(image))
    other = {"stage_1.params.pretrained_decoder_path": None, "stage_1.ckpt": tmp_path / "stage1.pt"}
    untrained = dreamloom.train(path, other, tmp_path / "same", progress=False).evaluate()
    assert (untrained["step"], untrained["samples"], untrained["psnr"]) == (0, 30, scores["psnr"])
    data = {"dataset.data_dir": tiny["dataset.data_dir"], "training.ema_decay": 0, "gan.loss.disc_weight": 0}
    assert dreamloom.train(path, data, tmp_path / "tuned", progress=False).evaluate()["psnr"] > scores["psnr"]


def test_a_transformer_fine_tunes_its_own_rows_and_keeps_the_checkpoints_of_its_interval(tmp_path, release):
    for label in (3, 7):
        write(tmp_path / f"data/{label}.png", numbered(20 * label))
        write(tmp_path / f"data/{label}.cls", str(label).encode())
    intervals = {"epochs": 3, "checkpoint_interval": 1, "log_interval": 0, "sample_every": 0, "ema_decay": 0.5}
    changes = {"training": intervals, "dataset.data_dir": tmp_path / "data", "conditioning.cfg_dropout_prob": 0}
    file = write_config(tmp_path, release, changes | {"eval.eval_interval": 0})
    run = dreamloom.train(file, out=tmp_path / "run", progress=False)
    change = (run.world_model.condition.table - transformer_weights()["ctx_embedder.embedding_table.weight"]).abs()
    assert change.amax(1).nonzero().flatten().tolist() == [3, 7] and change.max() < 0.01
    assert not torch.equal(run.world_model.time.frequencies, transformer_weights()["t_embedder.W"])
    kept = sorted((run.path / "checkpoints").glob("generator-*"))
    assert [path.stem for path in kept] == [f"generator-epoch-000{epoch}" for epoch in (1, 2, 3)]
    assert not list((run.path / "media").glob("samples_*"))
    assert len((run.path / "eval" / "ema.csv").read_text().splitlines()) == 2
    first, last = (dreamloom.load(file, {"stage_2.ckpt": path}).world_model.condition.table for path in kept[::2])
    assert torch.equal(last, run.world_model.condition.table) and not torch.equal(first, last)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_weights_that_are_unsafe_missing_or_of_other_sizes_are_refused(tmp_path, release):
    torch.save({"ema": transformer_weights() | {"extra": Payload(tmp_path / "called")}}, tmp_path / "unsafe.pt")
    torch.save({"model": decoder_weights()}, tmp_path / "nested.pt")
    file = write_config(tmp_path, release)
    for overrides, message in (
        ({"stage_2.ckpt": tmp_path / "unsafe.pt"}, "holds only a state dict"),
        ({"stage_1.params.pretrained_decoder_path": tmp_path / "nested.pt"}, "'model' is no tensor"),
        ({"stage_2.ckpt": None}, "without weights to run. Set stage_2.ckpt"),
        ({"stage_2.params.depth": [2, 2]}, "Check stage_2.params.depth"),
        ({"stage_2.params.num_heads": [4, 2]}, "qk_gain"),
        ({"misc.num_classes": 1000}, "condition.table"),
        ({"stage_2.target": "transformer"}, "Set stage_2.target=ddt"),
    ):
        with pytest.raises(UserError, match=re.escape(message)):
            dreamloom.load(file, overrides)
    assert not (tmp_path / "called").exists()


def test_a_navigation_sample_has_the_frames_and_the_move_before_it(tmp_path):
    params = DatasetParams(context_size=2, len_traj_pred=3)
    config = DatasetConfig("nwm", data_dir=write_walks(tmp_path), condition_type="nwm", params=params)
    images, seen = ImageSet.open(config, "dataset", SkippedFiles()), set()
    for index, seed in np.ndindex(len(images), 20):
        sample = images.read((0, index), (4, 4), seed=seed)
        frame, (before, last) = int(sample.picture[0, 0, 0]), sample.context[:, 0, 0, 0].tolist()
        steps = frame - last  # Each is 2 waypoints forward, of a range of 8.
        assert before == last - 1 and sample.move == pytest.approx([steps / 2 - 1, -0.5, 0, steps / 128], abs=1e-6)
        seen.add((frame, steps))
    frames = (2, 3, 4, 102, 103, 104, 105)
    assert seen == {(frame, steps) for frame in frames for steps in (1, 2, 3) if steps < frame % 100}
    (tmp_path / "recon_action_stats.json").unlink()
    with pytest.raises(UserError, match=r"recon_action_stats\.json"):
        ImageSet.open(config, "dataset", SkippedFiles())


def test_a_navigation_config_fine_tunes_and_scores_its_predictions(tmp_path, release, caplog):
    torch.save(transformer_weights("nwm"), tmp_path / "checkpoint.pt")
    np.savez(tmp_path / "inception.npz", mu=np.zeros(3), sigma=np.eye(3))
    params = {"data_dir": write_walks(tmp_path / "walks"), "context_size": 2, "metric_waypoint_spacing": 0.5}
    dataset = {"target": "nwm", "data_dir": "elsewhere", "condition_type": "nwm", "params": params}
    scored = dataset | {"split": "val", "metrics": ["fid", "lpips"], "reference_npz": str(tmp_path / "inception.npz")}
    changes = {"dataset": dataset, "eval.datasets.walks": scored, "conditioning": {"type": "nwm"}}
    run = dreamloom.train(write_config(tmp_path, release, changes), out=tmp_path / "run", progress=False)
    assert "The data set itself is the reference" in caplog.text and "does not use" not in caplog.text
    scores, reseeded = run.evaluate(), dreamloom.load(run.path, ["eval.seed=1"]).evaluate()
    assert scores["samples"] == 7 and scores["perceptual_encoder"] != reseeded["perceptual_encoder"]
    tuned = last_state(run.path)["generator"]["model"]["condition.move.weight"]
    assert 0 < (tuned - values("ctx_embedder.action_proj.weight", 16, 3)).abs().max() < 0.01
    assert run.sample(9).shape == (9, 32, 32, 3)


def test_a_generator_trains_on_a_vae_and_aligns_with_another_encoder(tmp_path, release, tiny):
    diffusers = pytest.importorskip("diffusers", reason="It needs the extra 'vae'")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    constants = {"scaling_factor": 0.5, "shift_factor": 0.25}
    vae = diffusers.AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks, **constants)
    vae.requires_grad_(False).save_pretrained(tmp_path / "vae")
    stage_1 = {"target": "stage1.VAE", "params": {"vae_type": str(tmp_path / "vae"), "resolution": 16, "eps": 1e-5}}
    encoder = tiny["stage_1.params.encoder_name"]
    changes = {
        "stage_2": {"ckpt": None, "params": {"patch_size": [4, 4]}},
        "repa": {"use_repa": True, "repa_layer_depth": 1, "target_encoder": encoder},
        "dataset.data_dir": tiny["dataset.data_dir"],
        "features.encoder_name": encoder,
    }
    run = dreamloom.train(write_config(tmp_path, release | {"stage_1": stage_1}, changes), out=tmp_path / "run")
    image = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8)
    mean = vae.encode(image.permute(0, 3, 1, 2) / 127.5 - 1).latent_dist.mean
    latents = run.autoencoder.encode({"image": image})
    torch.testing.assert_close(latents, (mean.flatten(2).mT - 0.25) * 0.5, atol=1e-4, rtol=1e-4)
    decoded = (127.5 * (vae.decode(mean).sample + 1)).clamp(0, 255).permute(0, 2, 3, 1)
    assert (run.autoencoder.decode(latents)["image"] - decoded).abs().max() < 0.6
    assert run.world_model.aligned.out_features == 16 and run.sample(label="red").shape == (1, 16, 16, 3)


def test_a_run_of_dreamloom_s_transformer_keeps_it_and_its_latents_under_an_raev2_file(tmp_path, release, tiny):
    """Such runs came from RAEv2's files before those selected `ddt`. This one also aligns with another encoder."""
    target = write_encoder(tmp_path / "target", hidden_size=12)
    changes = {"stage_2.ckpt": None, "dataset.data_dir": tiny["dataset.data_dir"]}
    changes |= {"repa": {"use_repa": True, "repa_layer_depth": 1, "target_encoder": target}}
    file = write_config(tmp_path, release, changes)
    earlier = {"stage_2.target": "transformer", "stage_1.params.convention": None}
    dreamloom.train(file, earlier, tmp_path / "run", progress=False)
    resumed = dreamloom.train(file, ["training.epochs=2"], tmp_path / "run", progress=False)
    reused = dreamloom.load(file, {"stage_1.ckpt": resumed.path, "stage_2.ckpt": resumed.path})
    for run in (resumed, reused):
        assert run.config.stage_2.target == "transformer" and not run.autoencoder.encoder.raev2
        assert run.world_model.aligned.out_features == 12
    rows = map(json.loads, (resumed.path / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if row.get("repa", 0) > 0] == [2, 4]
