import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from helpers import last_state, train_brief, train_joint

import dreamloom
from dreamloom import UserError
from dreamloom.config.layers import parse_overrides, to_yaml
from dreamloom.config.resolve import ConfigLayers, read_request, resolve
from dreamloom.config.schema import Config, DatasetConfig
from dreamloom.config.typed import structure
from dreamloom.config.updates import update_config
from dreamloom.training.optim import make_schedule

STORE = Path(__file__).parents[1] / "stored" / "v1" / "recorded"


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
        ("training.optimizer.betas=[0.9]", "too few entries"),
        ("training.global_seed=-1", "training.global_seed must be between"),
        ("training={global_batch_size: 10, grad_accum_steps: 3}", "does not divide"),
        ("sampler.method=huen", "Did you mean 'heun'?"),
        ("stage_1.training.scheduler={warmup_steps: 9, decay_end_steps: 3}", "before its warm-up ends"),
        ("stage_2.params.width=0", "stage_2.params.width must be at least 1"),
        ("stage_2.target=mpl", "stage_2.target must be joint or screen or objects or mlp"),
        ("stage_2.target=toys.Dot", "no torch.nn.Module subclass 'Dot'"),
        ("stage_2.ckpt=nowhere.safetensors", "does not exist"),
        ("misc.latent_size=[7,1,1]", "misc.latent_size is [7, 1, 1]"),
        ("agent.gama=0.5", "Did you mean 'agent.gamma'?"),
        ("agent.entropy_weight=much", "agent.entropy_weight must be a number"),
        ("training={optimizer: {lr: 0.1}, scheduler: {base_lr: 0.2}}", "both set the peak rate"),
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


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("atari", "policy.params.core=lstm", "no parameter of sprites. The recipe 'atari-objects' has it"),
        ("atari", "agent.normalize_returns=false", "not use agent.normalize_returns.*'atari-objects' has it"),
        ("control", "agent.entropy_weight=0.01", "not use agent.entropy_weight.*'control-imagination' has it"),
        ("control", "stage_2.params.head_width=8", "no parameter of joint. The recipe 'control-imagination' has it"),
        ("control", "stage_1.params.code=8", "not use stage_1.params.code.*'control-imagination' has it"),
        ("control", "sampler.num_steps=2", "not use sampler.num_steps.*'control-imagination' has it"),
        ("control", "stage_1.target=objects", "not use stage_1.target.*'control-imagination' has it"),
        ("control", "agent.autoencoder_updates=3", "not use agent.autoencoder_updates.*'control-imagination' has it"),
        ("control", "agent.algorithm=imagination", "or use the recipe 'control-imagination'"),
        ("atari", "stage_1.target=objects stage_2.target=objects", "use the recipe 'atari-objects'"),
        ("control", "training.epochs=3", "not use training.epochs"),
        ("control", "grpo.clip=0.1", "not use grpo.clip"),
        ("control", "agent.expansion_steps=1000000", "the limit is 64"),
        ("control-imagination", "stage_2.target=torch.nn.SiLU", "lacks context, loss, predict"),
        ("control-imagination", "transport.time_dist_type=uniform", "logit-normal_MEAN_STD"),
        (
            "control",
            f"dataset.data_dir={STORE} env.steps=500 conditioning.type=none",
            "not use env.steps. Drop that.$",
        ),
        ("clone", f"dataset.data_dir={STORE} agent.candidates=1000000", "the limit is 1,024"),
    ],
)
def test_a_key_that_the_models_lack_is_refused_with_the_recipe_that_has_it(tmp_path, recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        dreamloom.train(recipe, overrides.split(), tmp_path / "run", smoke=True, trust_code=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("override", ["stage_2.params.width=256", "training.cuda_graphs=false", "inherit=false"])
@pytest.mark.parametrize("recipe", ["atari", "atari-full", "control", "video"])
def test_no_key_changes_the_models(recipe, override):
    def classes(config):
        return config.stage_1.target, config.stage_2.target, config.policy.target, config.agent.algorithm

    assert classes(config_of(override, recipe=recipe)) == classes(config_of(recipe=recipe))


@pytest.mark.parametrize(
    ("recipe", "options", "target"),
    [
        ("control", {"traits": ["offline"]}, "mlp"),
        ("control", {"traits": ["offline"], "overrides": {"stage_2": {"target": "joint"}}}, "joint"),
        ("control", {"origin": {"policy": {"target": "actor_critic"}}}, "mlp"),
        ("control", {"origin": {"stage_1": {"target": "small"}}}, "joint"),
        ("video", {"traits": ["without_cameras"]}, "video_transformer"),
        ("clone", {"traits": ["without_cameras"]}, "mlp"),
        ("atari-full", {"traits": ["model_free"]}, "objects"),
    ],
)
def test_the_data_and_given_weights_choose_the_defaults_that_a_recipe_names(recipe, options, target):
    config = ConfigLayers({"recipe": recipe}, **options).resolve()
    assert (config.recipe, config.stage_2.target) == (recipe, target)


def test_a_learning_rate_is_the_peak_of_a_recipes_schedule():
    config = config_of("training.optimizer.lr=2e-4", "policy.training.optimizer.lr=5e-4")
    model, policy = (update_config(config, section) for section in ("stage_2", "policy"))
    assert [make_schedule(model, 1)(update) for update in (0, 99)] == pytest.approx([2e-4, 3e-5])
    assert [make_schedule(policy, 1)(update) for update in (0, 99)] == pytest.approx([5e-4, 1e-4])
    assert model.optimizer.adamw_lr == pytest.approx(4e-5)
    resumed = ConfigLayers({"recipe": "atari"}, parse_overrides(["policy.training.optimizer.lr=5e-4"]), stored=config)
    assert resumed.resolve() == config


def test_numpys_numbers_are_numbers():
    values = {"agent.gamma": np.float64(0.5), "env": {"steps": np.int64(99), "kwargs": {"size": np.arange(2)}}}
    config = resolve({"recipe": "control"}, parse_overrides(values))
    assert to_yaml(config) == to_yaml(
        config_of("agent.gamma=0.5", "env.steps=99", "env.kwargs.size=[0,1]", recipe="control")
    )


def test_the_stored_config_is_complete_and_trains_again(tmp_path):
    run = train_joint(tmp_path / "a")
    stored = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert stored.keys() == dataclasses.asdict(Config()).keys()
    assert stored["stage_2"]["params"]["steps"] == run.world_model.steps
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
        train_joint(tmp_path)
        monkeypatch.setenv("SECRET", "hidden")
        config = tmp_path / "config.yaml"
        config.write_text(config.read_text().replace("split: train", "split: ${oc.env:SECRET}"))
        assert dreamloom.load(tmp_path).config.dataset.split == "${oc.env:SECRET}"
        assert train_joint(tmp_path).config.dataset.split == "${oc.env:SECRET}"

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
