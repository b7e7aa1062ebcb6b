"""RAEv2's config files, and the configs at its published size."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from pictures import numbered, write
from raev2_files import SIZES, dinov3_weights, write_config

import dreamloom
from dreamloom import UserError
from dreamloom.config.resolve import read_request, resolve
from dreamloom.config.updates import update_config
from dreamloom.datasets.images.sets import ImageSet, SkippedFiles
from dreamloom.images.dataset_info import DatasetInfo, find_dataset_info
from dreamloom.images.models import build_models

FILE = {
    "stage_1": {
        "target": "stage1.RAE",
        "params": {"encoder_name": "dinov2-vit-b", "decoder_config_path": "decoder/ViTXL"},
    },
    "stage_2": {
        "target": "stage2.models.DDT.DiTwDDTHeadIG",
        "params": {"input_size": 16, "patch_size": [1, 1], "in_channels": 768, "depth": [9, 1]},
    },
    "guidance": {"ig": {"scale": 0.0}},
    "dataset": {"mix": [{"target": "blip3o", "name": "web", "data_dir": "web", "split": ["long", "short"]}]},
    "training": {"clip_grad": 0.0, "optimizer": {"type": "gmuon", "ns_coefficients_preset": "OTHER"}},
    "eval": {
        "datasets": {"a": {"data_dir": "a", "metrics": ["fid", "inception_score"]}, "b": {"metrics": ["geneval"]}}
    },
    "gan": {"arch": {"ks": 9}, "loss": {"disc_start": 3}},
}


def config_of(tmp_path, changes=None, file=FILE, smoke=False):
    return resolve(read_request(write_config(tmp_path, file, changes)), {}, smoke)


def millions(module):
    return round(sum(parameter.numel() for parameter in module.parameters()) / 1e6)


def test_a_set_lies_in_the_subfolder_of_its_target_or_name(tmp_path):
    for name in ("blip3o", "a"):
        (tmp_path / name).mkdir()
    mix = [{"target": target, "data_dir": str(tmp_path)} for target in ("blip3o", "imagenet")]
    config = config_of(tmp_path, {"dataset.mix": mix, "eval.datasets.a.data_dir": tmp_path})
    found = [each.data_dir for each in (*config.dataset.mix, config.eval.datasets["a"])]
    assert found == [str(tmp_path / name) for name in ("blip3o", "", "a")]


def test_a_file_maps_to_ours_and_what_is_left_out_is_named(tmp_path, caplog):
    config = config_of(tmp_path)
    assert (config.recipe, config.dataset.mix[0].splits, config.guidance.ig.scale) == ("generate", ["long", "short"], 1)
    assert (config.gan.loss.disc_start, config.gan.loss.disc_weight, config.training.virtual_epoch_steps) == (
        3,
        0.75,
        None,
    )
    assert {name: each.metrics for name, each in config.eval.datasets.items()} == {"a": ["fid"]}
    assert all(key in caplog.text for key in ("gan.arch.ks", "inception_score", "geneval", "ns_coefficients_preset"))
    with torch.device("meta"):
        models = build_models(config, DatasetInfo((256, 256)))
    assert models.autoencoder.latent_shape == (256, 768) and models.generator.early_depth == 8
    assert models.autoencoder.encoder.name == "facebook/dinov2-with-registers-base"


def test_absent_keys_take_raev2_s_defaults(tmp_path):
    config = config_of(tmp_path, {"eval.datasets.b.metrics": None})
    assert (config.stage_2.target, config.stage_1.params["convention"]) == ("ddt", "raev2")
    assert (config.transport.prediction, config.misc.time_dist_shift_dim) == ("velocity", 196608)
    assert (config.conditioning.type, config.conditioning.text_encoder.max_length) == ("label", 256)
    assert (config.repa.target_encoder, config.training.ema_warmup, config.dataset.heldout) == (
        "dinov2-vit-b",
        False,
        0,
    )
    assert config.eval.datasets["b"].metrics == ["fid"] and config.eval.num_samples > 50_000


def test_keys_move_to_where_the_schema_has_them(tmp_path):
    changes = {
        "internal_guidance": {"base_model_depth": 3, "base_model_coeff": 0.5},
        "stage_2.params.num_classes": 7,
        "conditioning": {"type": "label", "arch": {"n_action_tokens": 2}},
        "dataset.condition_type": "nwm",
        "guidance.ig.unconditional_scale": 2.0,
        "training.scheduler.warmup_epochs": 20,
        "training.optimizer.ns_coefficients_preset": "YOU_COEFFICIENTS",
    }
    config = config_of(tmp_path, changes)
    assert config.stage_2.params.items() >= changes["internal_guidance"].items() and config.misc.num_classes == 7
    assert (config.conditioning.type, config.conditioning.arch.num_c_tokens) == ("nwm", 2)
    assert (config.guidance.ig.scale, config.training.scheduler.decay_end_epoch) == (0, 20)
    assert config.training.optimizer.ns_coefficients_preset == "YOU_COEFFICIENTS"


def test_keys_that_raev2_does_not_read_change_nothing(tmp_path):
    rates = {"optimizer": {"lr": 1.0, "adamw_lr": 0.5}, "scheduler": {"type": "linear"}, "grad_accum_steps": 2}
    mix = [{"target": "blip3o", "type": "hf"}, {"target": "rendertext-256", "split": "x", "subset": "root"}]
    file = {"stage_1": FILE["stage_1"], "training": rates, "dataset": {"mix": mix}}
    config = config_of(tmp_path, {"eval.datasets.mscoco.metrics": ["psnr"]}, file)
    updates, (web, text) = update_config(config, "stage_1"), config.dataset.mix
    assert (updates.scheduler.base_lr, updates.optimizer.adamw_lr, updates.grad_accum_steps) == (2e-4, None, 1)
    assert (web.type, web.split, text.split, text.subsets) == (None, "short-caption", "train", ["root"])
    assert config.eval.datasets["mscoco"].split == "val"


def test_the_encoder_and_imagenet_s_names_come_from_raev2_s_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "set/a.png", numbered(1))
    write(tmp_path / "set/a.cls", b"1")
    changes = {"dataset": {"mix": None, "target": "imagenet", "data_dir": "set", "condition_type": "text"}}
    changes |= {"stage_1.params.encoder_name": "dinov3-vit-l16"}

    def examples():
        config = config_of(tmp_path, changes)
        images = ImageSet.open(config.dataset, "dataset", SkippedFiles())
        info = find_dataset_info(config, images)
        info.check_conditions(images.parts[0])
        return info.examples

    with pytest.raises(UserError, match=r"Set conditioning\.class_names"):
        examples()
    write(tmp_path / "src/data/imagenet_classes.py", b'NAMES = [\n    "ant",  # 0\n    "blue bee",  # 1\n]\n')
    assert examples() == ["a photo of a blue bee"]
    (folder := tmp_path / "pretrained_models/encoders/dinov3").mkdir(parents=True)
    torch.save(dinov3_weights(), folder / "dinov3_vitl16_pretrain_lvd1689m-8aa4cbdd.pth")
    config = config_of(tmp_path, changes | {"stage_2.params.in_channels": 16, "stage_1.params.layers": [1]})
    monkeypatch.chdir("/")
    with torch.device("meta"):
        assert build_models(config, DatasetInfo((256, 256))).autoencoder.latent_shape == (256, 16)


def test_a_decoder_s_other_losses_are_named_unless_they_are_off(tmp_path, caplog):
    file = {"stage_1": FILE["stage_1"], "dataset": {"data_dir": "a"}}
    config_of(tmp_path, {"gan.loss": {"disc_weight": 0, "perceptual_weight": 0}}, file)
    assert not caplog.text
    config_of(tmp_path, file=file)
    assert "gan.arch: the discriminator" in caplog.text and "LPIPS only if features.lpips_weights" in caplog.text


def test_a_smoke_run_scores_few_samples_whatever_the_file_asks(tmp_path):
    changes = {"eval.datasets.a.num_samples": 50_000}
    full, smoke = (config_of(tmp_path, changes, smoke=smoke).eval for smoke in (False, True))
    assert (full.datasets["a"].num_samples, smoke.datasets["a"].num_samples, smoke.num_samples) == (50_000, None, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stage_1.target": "stage1.Flux2VAE"}, "stage_1.target 'stage1.Flux2VAE'"),
        ({"stage_1.params.encoder_name": "eupe-vit-b16"}, "not a known encoder"),
        ({"stage_1.params.decoder_config_path": "nowhere"}, "decoder_config_path (nowhere)"),
        ({"stage_2.params.patch_size": [2, 1]}, "patch_size must be the same"),
        ({"stage_2.params.use_wavelets": True}, "stage_2.params.use_wavelets"),
        ({"stage_2.params.in_channels": 512}, "768 channels"),
        ({"stage_2.params.use_cfg_conds": True}, "use_cfg_conds"),
        ({"internal_guidance.depth": 3}, "internal_guidance takes"),
        ({"repa": {"use_repa": True, "layers": 2}}, "repa.layers"),
        ({"transport.path_type": "cosine"}, "transport.path_type"),
    ],
)
def test_a_key_that_would_change_the_model_is_an_error(tmp_path, changes, message):
    with pytest.raises(UserError, match=re.escape(message)), torch.device("meta"):
        build_models(config_of(tmp_path, changes), DatasetInfo((256, 256)))


def test_a_file_trains_with_its_own_decoder_and_statistics(tmp_path, tiny):
    """The decoder's block is checked against torch's own pre-norm layer."""
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", 1e-12, batch_first=True, norm_first=True)
    embed, output, first = torch.nn.Linear(16, 8), torch.nn.Linear(8, 16 * 16 * 3), torch.randn(1, 1, 8)
    parts = {"decoder_embed": embed, "decoder_pred": output, "decoder_norm": torch.nn.LayerNorm(8)}
    inner = {
        "attention.output.dense": layer.self_attn.out_proj,
        "intermediate.dense": layer.linear1,
        "output.dense": layer.linear2,
    }
    inner |= {"layernorm_before": layer.norm1, "layernorm_after": layer.norm2}
    parts |= {f"decoder_layers.0.{name}": part for name, part in inner.items()}
    weights = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}
    for key in ("weight", "bias"):
        for name, value in zip(
            ("query", "key", "value"), getattr(layer.self_attn, f"in_proj_{key}").data.chunk(3), strict=True
        ):
            weights[f"decoder_layers.0.attention.attention.{name}.{key}"] = value
    torch.save(
        weights | {"trainable_cls_token": first, "decoder_pos_embed": torch.zeros(1, 5, 8)}, tmp_path / "decoder.pt"
    )
    mean, variance = torch.randn(16, 2, 2), torch.rand(16, 2, 2)
    torch.save({"mean": mean, "var": variance}, tmp_path / "stats.pt")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
    (tmp_path / "config.json").write_text(json.dumps({f"decoder_{key}": value for key, value in sizes.items()}))
    paths = {"decoder_config_path": "", "pretrained_decoder_path": "decoder.pt", "normalization_stat_path": "stats.pt"}
    params = {key: str(tmp_path / name) for key, name in paths.items()} | {
        "encoder_name": tiny["stage_1.params.encoder_name"],
        "resolution": 32,
    }
    file = {
        "stage_1": {"target": "stage1.RAE", "params": params},
        "stage_2": {"target": "stage2.models.DDT.DiTwDDTHead", "params": SIZES | {"depth": [1, 1]}},
        "dataset": {"target": "imagenet", "data_dir": tiny["dataset.data_dir"], "condition_type": "label"},
        "training": {"epochs": 1},
        "sampler": {"num_steps": 1},
    }
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(file))
    dreamloom.train(tmp_path / "theirs.yaml", out=tmp_path / "run", progress=False)
    for name in ("config.json", "decoder.pt", "stats.pt"):
        (tmp_path / name).unlink()
    autoencoder, latents = dreamloom.load(tmp_path / "run").autoencoder, torch.randn(1, 4, 16)
    angles = [torch.tensor(place)[:, None] * torch.tensor([1, 0.01]) for place in ([0, 1, 0, 1], [0, 0, 1, 1])]
    positions = torch.cat([wave for each in angles for wave in (each.sin(), each.cos())], 1)
    tokens = embed(latents * (variance.flatten(1).T + 1e-5).sqrt() + mean.flatten(1).T) + positions
    top_right = output(F.layer_norm(layer(torch.cat([first, tokens], 1)), (8,)))[0, 2].view(16, 16, 3)
    assert (autoencoder.decode(latents)["image"][0, :16, 16:] - 255 * top_right.clamp(0, 1)).abs().max() < 0.6


@pytest.mark.parametrize(
    ("name", "info"),
    [("imagenet-256", {"condition": "label"}), ("text-to-image", {"condition": "text", "text_width": 1024})],
)
def test_the_published_sizes_build_on_the_meta_device(name, info):
    config = resolve(read_request(Path(__file__).parents[2] / "configs" / f"{name}.yaml"), {}, False)
    with torch.device("meta"):
        models = build_models(config, DatasetInfo((256, 256), **info))
    assert models.autoencoder.latent_shape == (256, 1024) and models.view.tokenizer.layers == list(range(11, 24, 2))
    assert models.generator.flow.shift == 8 and update_config(config, "stage_2").optimizer.type == "gmuon"
    # A block has 12 × width² weights, and a modulation 3 × trunk × head. The decoder's MLP is 4096 wide.
    assert millions(models.generator) == pytest.approx(
        (28 * 12 * 1440**2 + 2 * 12 * 2048**2 + 14 * 1440 * 2048) / 1e6, rel=0.03
    )
    assert millions(models.autoencoder) == pytest.approx(28 * (4 * 1152**2 + 2 * 1152 * 4096) / 1e6, rel=0.01)
