"""The recipe `generate`, from its pieces to the command."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import Crash, last_state, learned, metrics
from pictures import (
    COLOURS,
    main_colours,
    numbered,
    png,
    square,
    train_images,
    write,
    write_encoder,
    write_squares,
    write_text_encoder,
)
from PIL import Image
from test_image_sets import write_shard
from typer.testing import CliRunner

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.cli.main import app
from dreamloom.config.schema import (
    ConditioningConfig,
    Config,
    GuidanceConfig,
    GuidanceRange,
    InternalGuidanceRange,
    RepaConfig,
)
from dreamloom.datasets.images.sets import ImageSample
from dreamloom.images.dataset_info import info_without_data
from dreamloom.models.rae.autoencoder import Tokenizer
from dreamloom.models.rae.generator import Condition, ConditionSpec, FlowGenerator, NoisyBatch
from dreamloom.models.rae.transformer import FlowTransformer
from dreamloom.nn.flow import Flow
from dreamloom.nn.transformer import Rope
from dreamloom.training.loop import Loop

LEARNING = {
    "training.virtual_epoch_steps": 60,
    "training.scheduler.base_lr": 0.03,
    "training.ema_decay": 0.9,
    "dataset.heldout": 0.25,
    "gan.loss": {"disc_weight": 0, "perceptual_weight": 0},
    "sampler.num_steps": 4,
    "misc.time_dist_shift_base": 8,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    return train_images(tmp_path_factory.mktemp("run"), tiny, LEARNING)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


class TestPieces:
    def test_guidance_by_hand(self):
        class Network(FlowGenerator):
            def forward(self, x_t, t, condition):
                return torch.tensor([5.0, 4.0] if condition.given else [2.0, 0.0]).unbind()

        def guided(kind, t):
            network = Network(Flow(), ConditionSpec(kind), RepaConfig(), (4, 4), (1, 1), 1, 1)
            return network.guided(Condition(torch.tensor([True])), config)(None, torch.tensor([t])).item()

        config = GuidanceConfig(cfg=GuidanceRange(3, 0.2, 0.6), ig=InternalGuidanceRange(2, 0.5, 0.9))
        assert [guided("label", t) for t in (0.1, 0.3, 0.55, 0.7)] == [5, 2 + 3 * (5 - 2), 4 + 3 * (6 - 4), 6]
        assert guided("none", 0.3) == 5

    def test_rotary_scores_depend_on_the_offset_alone(self):
        cos, sin = (each[:, 0] for each in Rope((3, 4), 8)(13))
        query, key = (x * cos + x.roll(4) * sin for x in torch.randn(2, 8))
        scores = query @ key.T
        torch.testing.assert_close(scores[0, 5], scores[6, 11])
        assert not scores[0, 1].isclose(scores[0, 4]) and not scores[0, 1].isclose(scores[1, 0])

    def test_padding_and_a_dropped_text_leave_no_trace_and_the_loss_has_its_terms(self):
        repa, sizes = RepaConfig(True, 1, 0.25), {"hidden_size": (16, 16), "num_heads": (2, 2), "base_model_depth": 2}
        model = FlowTransformer((1, 3), (3, 4), Flow(), ConditionSpec("text", 5), repa, **sizes)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        x, noise, t, texts = (
            torch.randn(1, 3, 4),
            torch.randn(1, 3, 4),
            torch.full((1, 1, 1), 0.5),
            torch.randn(2, 1, 4, 5),
        )

        def condition(text, length, given=True):
            return Condition(torch.tensor([given]), text, torch.arange(text.shape[1])[None] < length)

        def output(*arguments):
            return model(x, t, condition(*arguments)).full

        torch.testing.assert_close(output(texts[0], 2), output(texts[0, :, :2], 2))
        torch.testing.assert_close(output(texts[0], 2, False), output(texts[1], 4, False))
        assert not output(texts[0], 2).allclose(output(texts[0], 3), atol=1e-4)
        full, early, aligned = (
            (each - x).square().mean() for each in model((x + noise) / 2, t, condition(texts[0], 2))
        )
        torch.testing.assert_close(
            model.loss(NoisyBatch(x, condition(texts[0], 2), noise, t))[0], 4 * full + 4 * early + aligned / 4
        )


def test_a_deep_generator_compiles_one_block_of_each_kind(tiny, tmp_path, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=backend))
    settings = {"stage_2.params.depth": [8, 2], "eval.kind": "none", "training.sample_every": 0}
    train_images(tmp_path / "plain", tiny, settings)
    train_images(tmp_path / "compiled", tiny, settings | {"training.compile": True})
    plain, compiled = (metrics(tmp_path / name, "generator")[-1]["loss"] for name in ("plain", "compiled"))
    rotating = [graph for graph in graphs if "roll" in graph.code]
    assert compiled == pytest.approx(plain) and len(rotating) == 2


def test_bfloat16_and_a_compiled_loss_follow_float32(tiny, tmp_path, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend="eager", fullgraph=True))
    monkeypatch.setattr("dreamloom.images.run.ImageRun.conclude", lambda *_: ({}, []))
    losses = {}
    for name, settings in (("plain", {}), ("bf16", {"precision": "bf16"}), ("compiled", {"compile": True})):
        train_images(tmp_path / name, tiny, {"training": settings})
        losses[name] = [metrics(tmp_path / name, task)[0]["loss"] for task in ("autoencoder", "generator")]
    assert losses["compiled"] == pytest.approx(losses["plain"])
    assert losses["plain"] != losses["bf16"] == pytest.approx(losses["plain"], rel=0.05)


class TestLearning:
    def test_labels(self, run):
        for label, colour in (("red", "red"), ("blue", "blue"), (1, "green")):
            assert main_colours(run.sample(8, label=label)) == [colour] * 8
        scores = json.loads((run.path / "eval" / "scores.json").read_text())
        assert scores["psnr"] > scores["psnr_mean_frame"] + 3 and scores["ssim"] > scores["ssim_mean_frame"]

    def test_captions_on_a_given_stage_1(self, run, tiny, tmp_path):
        data = {"dataset.data_dir": write_squares(tmp_path / "data", captions=True), "stage_1.ckpt": run.path}
        text = {"conditioning.text_encoder.model_name": write_text_encoder(tmp_path / "bert")}
        others = {
            key: value for key, value in tiny.items() if not key.startswith("stage_1") and "image_size" not in key
        }
        captioned = train_images(tmp_path / "run", others, LEARNING | data | text)
        torch.testing.assert_close(captioned.autoencoder.state_dict(), run.autoencoder.state_dict(), rtol=0, atol=0)
        for colour in COLOURS:
            assert main_colours(captioned.sample(8, text=f"a {colour} square")) == [colour] * 8

    def test_the_command_needs_no_data_and_a_seed_gives_the_same_pictures(self, run, tmp_path):
        def sample(*arguments):
            result = CliRunner().invoke(app, ["sample", str(run.path), "dataset.data_dir=gone", *map(str, arguments)])
            assert result.exit_code == 0, result.exception

        sample("--label", "blue", "--seed", 3, "--out", tmp_path / "one.png")
        sample("--label", "blue", "--seed", 3, "--count", 3, "--out", tmp_path / "grid.png")
        for _ in range(2):
            sample("--count", 2, "--out", tmp_path / "many")
        one, grid = (np.asarray(Image.open(tmp_path / name)).astype(int) for name in ("one.png", "grid.png"))
        assert one.shape == (16, 24, 3) and grid.shape == (32, 48, 3) and main_colours(one[None]) == ["blue"]
        assert abs(grid[:16, :24] - one).max() <= 1 < abs(grid[:16, 24:] - one).max()
        assert len(list((tmp_path / "many").iterdir())) == 4

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [({"label": 3}, "out of range"), ({"label": "gren"}, "Did you mean 'green'"), ({"text": "a"}, "takes a label")],
    )
    def test_a_condition_that_does_not_fit(self, run, arguments, message):
        with pytest.raises(UserError, match=message):
            run.sample(**arguments)


class TestScores:
    def test_they_do_not_depend_on_the_batch_size_and_references_agree(self, run, tiny, tmp_path):
        pictures = np.stack([square(colour, number) for colour in COLOURS for number in range(10)])
        features = run.autoencoder.encoder.tokens(torch.tensor(pictures).permute(0, 3, 1, 2) / 255, [1])[0].mean(1)
        np.savez_compressed(tmp_path / "pictures.npz", pictures)
        np.savez(tmp_path / "statistics.npz", mu=features.mean(0).numpy(), sigma=np.cov(features.T))
        np.savez(tmp_path / "other.npz", 255 - pictures)
        sets = {name: {"data_dir": tiny["dataset.data_dir"]} for name in ("own", "pictures", "statistics", "other")}
        for name in list(sets)[1:]:
            sets[name] |= {"reference_npz": str(tmp_path / f"{name}.npz"), "metrics": ["fd", "rfd"]}
        small, large = (
            dreamloom.load(run.path, {"eval.datasets": sets, "eval.batch_size": size}).evaluate()["datasets"]
            for size in (7, 64)
        )
        assert small["own"] == pytest.approx(large["own"], rel=2e-3) and "fid" not in small["own"]
        for name in ("pictures", "statistics"):
            assert small[name] == pytest.approx({key: small["own"][key] for key in small[name]}, rel=1e-3, abs=1e-4)
        assert small["other"]["fd_encoder"] > 3 * small["own"]["fd_encoder"]

    def test_intervals_tables_and_grids(self, tiny, tmp_path):
        sets = {
            "a": {"data_dir": tiny["dataset.data_dir"], "num_samples": 5},
            "b": {"data_dir": tiny["dataset.data_dir"], "metrics": ["psnr"]},
        }
        train_images(
            tmp_path,
            tiny,
            {"eval": {"datasets": sets, "eval_interval": 4, "eval_model": True}, "training.sample_every": 4},
        )
        ema, raw = (table(tmp_path / "eval" / f"{name}.csv") for name in ("ema", "raw"))
        assert [(row["step"], row["dataset"], row["samples"]) for row in raw] == [
            (step, *each) for step in ("4", "8", "12") for each in (("a", "5"), ("b", "30"))
        ]
        assert [bool(row["fd_encoder"]) for row in ema] == [False, False, True, False, True, False]
        assert ema[0]["psnr"] != raw[0]["psnr"] and ema[0]["psnr_mean_frame"] == raw[0]["psnr_mean_frame"]
        assert {"reconstructions_0000004.png", "samples_0000010.png", "samples.png"} < {
            path.name for path in (tmp_path / "media").iterdir()
        }


class TestData:
    def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(self, tiny, tmp_path, monkeypatch):
        write_shard(tmp_path / "shards" / "0.tar", range(70))
        mix = [
            {"data_dir": str(tmp_path / "shards"), "weight": 2, "shuffle_buffer": 16},
            {"data_dir": tiny["dataset.data_dir"]},
        ]
        settings = {
            "dataset.data_dir": None,
            "dataset.mix": mix,
            "conditioning.type": "label",
            "training.num_workers": 2,
            "training.virtual_epoch_steps": 4,
        }
        train_images(tmp_path / "whole", tiny, settings)
        tick, ticks, crashes = Loop.tick, [], 0

        def dying(self):
            ticks.append(self)
            if len(ticks) % 6 == 0:
                raise Crash
            tick(self)

        monkeypatch.setattr(Loop, "tick", dying)
        settings |= {
            "training.checkpoint_seconds": 1e-9,
            "dataset.shared_tmpdir": tmp_path / "cache",
            "training.num_workers": 0,
        }
        while crashes < 10:
            try:
                train_images(tmp_path / "cut", tiny, settings)
                break
            except Crash:
                crashes += 1
        assert 3 <= crashes < 10
        torch.testing.assert_close(learned(tmp_path / "cut"), learned(tmp_path / "whole"), rtol=0, atol=0)

    def test_latents_are_encoded_once_for_each_encoder_size_and_content(self, tiny, tmp_path, monkeypatch):
        data, counts, encode = shutil.copytree(tiny["dataset.data_dir"], tmp_path / "data"), [], Tokenizer.__call__
        for path in data.rglob("*.png"):  # The split follows the bytes, which compression makes vary between machines.
            Image.open(path).copy().save(path, compress_level=0)
        monkeypatch.setattr(
            Tokenizer,
            "__call__",
            lambda self, pictures, grid: counts.append(len(pictures)) or encode(self, pictures, grid),
        )
        monkeypatch.setattr("dreamloom.images.run.ImageRun.conclude", lambda *_: ({}, []))

        def encoded(name, changes=None):
            counts.clear()
            train_images(tmp_path / name, tiny, {"dataset.data_dir": data} | (changes or {}), "rae")
            return sum(counts)

        assert [encoded("first"), encoded("again", {"training.global_seed": 1})] == [30, 0]
        assert encoded("uncached", {"dataset.cache_gb": 0}) == 27 + 6 * 8
        torch.testing.assert_close(*(learned(tmp_path / name) for name in ("first", "uncached")), atol=1e-3, rtol=0)
        assert encoded("size", {"training.image_size": 22}) == encoded("layers", {"stage_1.params.layers": [0]}) == 30
        assert encoded("encoder", {"stage_1.params.encoder_name": write_encoder(tmp_path / "weights", seed=1)}) == 30
        write(data / "red" / "0.png", png(square("blue", 0)))
        assert encoded("edited") == 30
        write(data / "red" / "new.png", png(square("red", 0)))
        with pytest.raises(UserError, match="27 to train on, and there are 28"):
            encoded("first")

    def test_fine_tuning_keeps_each_class_s_row_and_scores_no_image_that_was_trained_on(self, run, tiny, tmp_path):
        data = shutil.copytree(tiny["dataset.data_dir"], tmp_path / "data")
        shutil.rmtree(data / "blue")
        for number in range(8):
            write(data / "yellow" / f"{number}.png", numbered(number))
        settings = {"dataset.data_dir": data, "dataset.seed": 1, "dataset.heldout": 0.9, "training.epochs": 1}
        export(run.path, ckpt := tmp_path / "export")
        tuned = train_images(tmp_path / "run", tiny, settings | {"stage_1.ckpt": ckpt, "stage_2.ckpt": ckpt})
        before, after = last_state(run.path), last_state(tuned.path)
        assert after["dataset_info"]["classes"] == ["yellow", "green", "red"]
        assert len(after["image_ids"]["held"]) >= 8
        assert not np.isin(after["image_ids"]["held"], before["image_ids"]["trained"]).any()
        write_squares(data, 10)
        shutil.move(data / "yellow", data / "red")
        grown = dreamloom.load(run.path, {"dataset.data_dir": data}).evaluate()
        assert grown["datasets"]["heldout"]["psnr_mean_frame"] == pytest.approx(run.evaluate()["psnr_mean_frame"])

    def test_an_image_size_that_a_given_stage_1_would_replace_is_refused(self, run, tiny, tmp_path):
        with pytest.raises(UserError, match=r"image_size is 48, but stage_1\.params\.resolution is \[16, 24\]"):
            train_images(tmp_path / "run", tiny, {"stage_1.ckpt": run.path, "training.image_size": 48})

    @pytest.mark.parametrize(
        ("label", "lines", "caption"),
        [
            ("1", "ant\n\nbee, honey bee\n", "one bee"),
            ("1", "1: ant\n2: bee\n", "one ant"),
            ("n00000002", "n00000001 ant\nn00000002 bee\n", "one bee"),
            ("sea lion", "ant\n", "one sea lion"),
        ],
    )
    def test_a_class_s_name_stands_in_for_a_missing_text(self, tmp_path, label, lines, caption):
        write(tmp_path / "names.txt", lines.encode())
        settings = {"type": "text", "class_names": str(tmp_path / "names.txt"), "prompt_template": "one {class_name}"}
        info = info_without_data(Config(conditioning=ConditioningConfig(**settings)))
        assert [info.caption(ImageSample(None, label, text)) for text in (None, "own")] == [caption, "own"]

    def test_a_corrupt_picture_is_counted_or_fatal_with_and_without_a_cache(self, tiny, tmp_path):
        for value in range(9):
            write(tmp_path / "data" / f"{value}.png", numbered(value) if value else b"broken")
        settings = {"dataset.data_dir": tmp_path / "data", "training.virtual_epoch_steps": None}
        run = train_images(tmp_path / "run", tiny, settings)
        assert list(json.loads((tmp_path / "run" / "eval" / "skipped.json").read_text())) == [
            str(tmp_path / "data" / "0.png")
        ]
        assert run.evaluate()["skipped"] == 1 and metrics(tmp_path / "run", "generator")[-1]["step"] == 2
        with pytest.raises(UserError, match="takes no condition"):
            run.sample(label=0)
        with pytest.raises(UserError, match=r"0\.png cannot be read"):
            train_images(tmp_path / "strict", tiny, settings | {"dataset.strict": True})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"misc.num_classes": 2}, "3 classes, and misc.num_classes is 2"),
        (
            {"dataset.data_dir": "shards", "conditioning.type": "label", "misc.num_classes": 1},
            "The label 1 is out of range",
        ),
        ({"dataset.data_dir": "flat", "conditioning.type": "text"}, "the data set has none"),
        ({"training.grad_accum_steps": 3}, "does not divide"),
        ({"stage_1.params.encoder_name": "./nowhere"}, "there is no folder ./nowhere"),
        ({"stage_1.params.encoder_name": "nobody/nothing"}, "'nobody/nothing' cannot be loaded"),
        ({"stage_1.params.encoder_name": "dinov3-vit-l16[norm]"}, "the flag 'norm'"),
        ({"stage_1.params.layers": [2]}, "blocks from 0 to 1"),
        ({"stage_1.params.resolution": [8]}, "resolution has too few entries"),
        ({"stage_1.target": "small"}, "stage_1.target must be rae"),
        ({"stage_2.params.num_heads": [3, 2]}, "does not suit 3 heads"),
        ({"stage_2.params.base_model_depth": None}, "guidance.ig needs an early output"),
        ({"repa": {"use_repa": True, "repa_layer_depth": 9}}, "the trunk has 2 block(s)"),
        ({"misc.latent_size": [16, 3, 2]}, "makes 2×3 token(s)"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(tiny, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_shard(tmp_path / "shards" / "0.tar", range(3))
    write(tmp_path / "flat" / "0.png", numbered(0))
    with pytest.raises(UserError, match=re.escape(message)):
        train_images(tmp_path / "run", tiny, overrides)
    assert not (tmp_path / "run").exists()
