import dataclasses
import logging
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from helpers import last_state, train_brief

import dreamloom
from dreamloom import UserError
from dreamloom.config.layers import parse_overrides
from dreamloom.config.resolve import read_request, resolve
from dreamloom.config.schema import Config, DatasetConfig
from dreamloom.config.typed import structure
from dreamloom.config.updates import update_config


def config_of(*overrides, recipe="atari", smoke=False):
    return resolve(read_request(recipe), parse_overrides(overrides), smoke)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.stpes=5", "Unknown key 'env.stpes'. Did you mean 'env.steps'?"),
        ("trainig.batch_size=5", "Did you mean 'training.batch_size'?"),
        ("training.lr=0.1", "'training.optimizer.lr'"),
        ("seed=1", "'training.global_seed'"),
        ("stage_2.params.widht=8", "Did you mean 'stage_2.params.width'?"),
        ("policy.training.batchsize=8", "Did you mean 'policy.training.batch_size'?"),
        ("env.id=ALE/Boxng-v5", "Did you mean 'Boxing'?"),
        ("env.id=CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("env.id=no_such_module:Env-v0", "'no_such_module', which does not import"),
        ("env.id=Combat", "not a known game"),
        ("env.steps=many", "env.steps must be a whole number, but is 'many'"),
        ("env.steps=1.5", "env.steps must be a whole number"),
        ("env.steps=true", "env.steps must be a whole number"),
        ("env.steps=", "env.steps must be a whole number, but is empty"),
        ("env.steps=-1", "env.steps must be at least 1"),
        ("env.steps=3", "at least env.num_envs"),
        ("env=3", "env is a section"),
        ("env.steps", "KEY=VALUE"),
        ("env.steps=[1", "cannot be read"),
        ("env.steps=${nowhere}", "env.steps"),
        ("agent.gamma=1.5", "agent.gamma must be between 0 and 1"),
        ("agent.model_free=2", "true or false"),
        ("training.optimizer.lr=.nan", "finite"),
        ("training.optimizer.betas=[0.9]", "must have 2 entries"),
        ("training.global_seed=-1", "training.global_seed must be between"),
        ("training={global_batch_size: 10, grad_accum_steps: 3}", "does not divide"),
        ("sampler.method=huen", "Did you mean 'heun'?"),
        ("stage_1.training.scheduler={warmup_steps: 9, decay_end_steps: 3}", "before its warm-up ends"),
        ("stage_2.params.width=0", "stage_2.params.width must be at least 1"),
        ("stage_2.target=mpl", "stage_2.target must be joint or screen or objects or mlp"),
        ("stage_2.target=toys.Dot", "no torch.nn.Module subclass 'Dot'"),
        ("stage_2.target=torch.nn.SiLU", "lacks context, loss, predict"),
        ("stage_2.ckpt=nowhere.safetensors", "does not exist"),
        ("misc.latent_size=[7,1,1]", "misc.latent_size is [7, 1, 1]"),
        ("transport.time_dist_type=uniform", "logit-normal_MEAN_STD"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(tmp_path, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        dreamloom.train("atari", ["env.num_envs=4", override], tmp_path / "run", smoke=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"recipe: atari\nenv: [1,\n  2\nagent: 3", "not valid YAML at line 4"),
        (b"recipe: atari\nenv:\n\tsteps: 3", "not valid YAML at line 3"),
        (b"recipe: atari\nenv: {}\nenv: {}", "duplicate key"),
        (b"- atari", "must hold a mapping"),
        (b"", "must name the recipe"),
        (b"recipe: atary", "Did you mean 'atari'?"),
        (b"recipe: atari # caf\xe9\n", "not UTF-8"),
        (b"recipe: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        config_of(recipe=tmp_path / "c.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_windows_saved_it(tmp_path, encoding):
    path = tmp_path / "mön config.yaml"
    path.write_bytes(
        "recipe: atari\r\n# é\r\nenv:\r\n  steps: 5e4\r\npolicy:\r\n# nothing\r\nagent.gamma: 0.5\r\n".encode(encoding)
    )
    assert config_of(recipe=path) == config_of("env.steps=50000", "agent.gamma=0.5")


def test_overrides_win_over_smoke_in_every_form():
    assert config_of(smoke=True).env.steps < 2000
    for overrides in (["env.steps=2_000"], {"env.steps": 2000}, {"env": {"steps": 2000}}):
        assert resolve(read_request("atari"), parse_overrides(overrides), smoke=True).env.steps == 2000


def test_a_shared_training_key_reaches_models_that_the_recipe_set_apart():
    config = config_of("training.optimizer.lr=0.25", "policy.training.optimizer.lr=0.5")
    assert update_config(config, "stage_2").optimizer.lr == 0.25
    assert update_config(config, "policy").optimizer.lr == 0.5
    assert (
        update_config(config, "stage_2").optimizer.weight_decay
        == update_config(config_of(), "stage_2").optimizer.weight_decay
        > 0
    )


def test_mixes_are_checked_at_any_depth():
    inner = {"mix": [{"data_dir": "a", "weight": 2}]}
    assert structure(DatasetConfig, {"mix": [inner]}).mix[0].mix[0].weight == 2.0
    with pytest.raises(UserError, match=re.escape("dataset.mix[0].mix[0].weight must be above 0")):
        structure(DatasetConfig, {"mix": [{"mix": [{"weight": 0}]}]}, "dataset")


def test_a_key_without_effect_is_named(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        train_brief(tmp_path, {"training.epochs": 3, "agent.longest_hold": 5})
    assert "does not use agent.warmup_hold, training.epochs" in caplog.text


def test_the_stored_config_is_complete_and_trains_again(tmp_path):
    run = train_brief(tmp_path / "a")
    stored = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert stored.keys() == dataclasses.asdict(Config()).keys()
    assert stored["stage_2"]["params"]["context"] == run.world_model.context
    assert dreamloom.train(tmp_path / "a" / "config.yaml", out=tmp_path / "b", progress=False).config == run.config


class TestOwnClasses:
    def test_params_reach_the_class_and_others_need_trust(self, tmp_path, monkeypatch):
        train_brief(tmp_path / "run", {"stage_2.target": "toys.WideWorldModel", "stage_2.params.factor": 3})
        assert dreamloom.load(tmp_path / "run").world_model.trunk[0].out_features == 3 * 32
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        for open_run in (dreamloom.load, train_brief):
            with pytest.raises(UserError, match=r"toys\.WideWorldModel.*--trust-code"):
                open_run(tmp_path / "run")
        assert type(dreamloom.load(tmp_path / "run", trust_code=True).world_model).__name__ == "WideWorldModel"

    def test_an_edited_run_imports_nothing(self, tmp_path, monkeypatch):
        train_brief(tmp_path / "run")
        (tmp_path / "planted.py").write_text("open('imported', 'w')")
        monkeypatch.chdir(tmp_path)
        config = tmp_path / "run" / "config.yaml"
        config.write_text(config.read_text().replace("target: mlp", "target: planted.Model"))
        with pytest.raises(UserError, match="--trust-code"):
            dreamloom.load(tmp_path / "run")
        assert not (tmp_path / "imported").exists()

    def test_a_stored_config_does_not_read_the_environment(self, tmp_path, monkeypatch):
        train_brief(tmp_path)
        monkeypatch.setenv("SECRET", "hidden")
        config = tmp_path / "config.yaml"
        config.write_text(config.read_text().replace("split: train", "split: ${oc.env:SECRET}"))
        assert dreamloom.load(tmp_path).config.dataset.split == "${oc.env:SECRET}"
        assert train_brief(tmp_path).config.dataset.split == "${oc.env:SECRET}"

    @pytest.mark.parametrize("form", ["run", "weights.safetensors", "weights.pt"])
    def test_ckpt_gives_the_first_weights(self, tmp_path, form):
        weights = train_brief(tmp_path / "run").autoencoder.state_dict()
        safetensors.torch.save_file(weights, tmp_path / "weights.safetensors")
        torch.save(weights, tmp_path / "weights.pt")
        frozen = {"agent.autoencoder_updates": 0, "agent.refit_updates": 0, "training.global_seed": 1}
        train_brief(tmp_path / "next", frozen | {"stage_1.ckpt": tmp_path / form})
        torch.testing.assert_close(last_state(tmp_path / "next")["autoencoder"]["ema"], dict(weights), rtol=0, atol=0)
        with pytest.raises(UserError, match="does not fit"):
            train_brief(tmp_path / "other", {"stage_1.ckpt": tmp_path / form, "stage_1.params.code": 5})

    def test_a_pickle_with_objects_is_refused(self, tmp_path):
        torch.save({"weight": Path("x")}, tmp_path / "weights.pt")
        with pytest.raises(UserError, match="only a state dict"):
            train_brief(tmp_path / "run", {"stage_1.ckpt": tmp_path / "weights.pt"})
