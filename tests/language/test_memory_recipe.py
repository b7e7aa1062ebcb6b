"""The recipe `memory` from end to end, on a tiny random model."""

import json
import shutil
import statistics

import pytest
import safetensors.torch
import torch
from helpers import Crash, cli, final_scores, last_state, learned, metrics, train_joint
from talking import language_settings, train_language, write_lines, write_model

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.report.page import write_report
from dreamloom.report.summary import Summary
from dreamloom.training.learner import Learner

ONLY = dict.fromkeys(("memory.supervised_updates", "memory.grpo_updates", "memory.trigger_updates"), 0)
DIALOGUE = {"task.target": "talking.Corridor"}


@pytest.fixture(scope="module")
def run(language_model, tmp_path_factory):
    return train_language(language_model, tmp_path_factory.mktemp("memory") / "run")


def transcripts(run, agent="memory"):
    lines = map(json.loads, (run.path / "eval" / "transcripts.jsonl").read_text().splitlines())
    return [line for line in lines if line["agent"] == agent]


def change(run, task, key):
    values = [row[key] for row in metrics(run.path, task)]
    return statistics.fmean(values[-4:]) - statistics.fmean(values[:4])


def test_the_reasoner_never_changes_and_is_in_no_checkpoint(run, language_model):
    held = {name.replace(".base_layer", ""): each for name, each in run._agent.reasoner.model.state_dict().items()}
    stored = safetensors.torch.load_file(f"{language_model}/model.safetensors")
    torch.testing.assert_close({name: held[name] for name in stored}, stored, rtol=0, atol=0)
    state = last_state(run.path)
    assert {name.split(".")[0] for name in state["weaver"]["model"]} == {"lora", "queries"}
    assert {name.split(".")[0] for name in state["trigger"]["model"]} == {"lora", "head"}
    assert all(each.any() for each in state["weaver"]["model"].values())  # Half of them began at zero.


def test_scores_are_those_of_the_transcripts_on_the_same_prompts(run):
    found = final_scores(run)
    for agent in ("memory", "no_memory", "always_firing", "random_firing"):
        lines, ending = transcripts(run, agent), "" if agent == "memory" else f"_{agent}"
        assert [line["turns"][0]["user"] for line in lines] == [line["turns"][0]["user"] for line in transcripts(run)]
        assert len(lines) == 4 and all(int(line["turns"][0]["user"].split()[1]) >= 20 for line in lines)
        assert found[f"accuracy{ending}"] == pytest.approx(statistics.fmean(line["return"] for line in lines))
        assert found[f"insertions{ending}"] == statistics.fmean(len(line["turns"][0]["woven"]) for line in lines)
    assert found["insertions_no_memory"] == 0 and found["insertions_always_firing"] >= 1
    assert found["accuracy_majority"] == 0.25


def test_a_loaded_run_and_its_export_score_and_answer_the_same(run, tmp_path):
    export(run.path, tmp_path / "export")
    warm = {"reasoner.temperature": 1.0}
    replies = dreamloom.load(run.path, warm).sample(3, text="say 1")
    assert len(set(replies)) == 3 and replies == dreamloom.load(tmp_path / "export", warm).sample(3, text="say 1")
    assert dreamloom.load(run.path, {"eval.batch_size": 3}).evaluate() == pytest.approx(final_scores(run), abs=1e-4)


def test_the_command_answers_a_prompt(run):
    result = cli("sample", run.path, "--text", "say 1")
    assert result.returncode == 0 and result.stdout == run.sample(text="say 1")[0] + "\n", result.stderr


def test_what_a_language_run_cannot_do_is_refused(run):
    for call, message in (
        (run.sample, "--text"),
        (run.make_env, "memory"),
        (lambda: run.sample(text="x" * 300), "past the model's context length of 256"),
        (dreamloom.load(run.path, {"eval.kind": "dynamic"}).evaluate, "the task is static"),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_a_strangers_task_class_needs_trust(run, tmp_path, monkeypatch):
    shutil.copytree(run.path, tmp_path / "run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with pytest.raises(UserError, match=r"talking\.Echo.*--trust-code"):
        dreamloom.load(tmp_path / "run")


def train_with_crashes(model, out, settings, fuses, monkeypatch):
    """Crash once in each stage of `fuses`, after that many of its updates, and resume."""
    update = Learner.update

    def dying(self):
        if fuses.get(self.objective.name) == self.updates:
            del fuses[self.objective.name]
            raise Crash
        update(self)

    monkeypatch.setattr(Learner, "update", dying)
    while fuses:
        with pytest.raises(Crash):
            train_language(model, out, settings | {"training.checkpoint_seconds": 1e-9})
    train_language(model, out, settings)


def test_a_killed_run_resumes_to_the_same_bits(run, language_model, tmp_path, monkeypatch):
    train_with_crashes(language_model, tmp_path, {}, {"weaver": 2, "grpo": 1, "trigger": 1}, monkeypatch)
    torch.testing.assert_close(learned(tmp_path), learned(run.path), rtol=0, atol=0)


def test_a_separate_weaver_with_a_kl_term_resumes_exports_and_may_move(language_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"weaver.params": {"latents": 2, "model_name": write_model("small", "narrow")}, "grpo.kl_weight": 1.0}
    with pytest.raises(UserError, match=r"no parameter of kv_weaver\. weaver\.target=weaver"):
        train_language(language_model, tmp_path / "whole", settings | {"weaver.target": "kv_weaver"})
    settings |= {"memory.supervised_updates": 1, "reasoner.max_new_tokens": 3, "eval.num_samples": 2}
    run = train_language(language_model, tmp_path / "whole", settings)
    assert run.config.weaver.params["model_name"] == str(tmp_path / "small")
    for stage in ("grpo", "trigger"):
        first, second = (row["kl"] for row in metrics(run.path, stage))
        assert first < 1e-9 < second
    parts = {name.split(".")[0] for name in last_state(run.path)["weaver"]["model"]}
    assert parts == {"lora", "queries", "projection", "separate"}
    train_with_crashes(language_model, tmp_path / "killed", settings, {"grpo": 1}, monkeypatch)
    torch.testing.assert_close(learned(tmp_path / "killed"), learned(run.path), rtol=0, atol=0)
    export(run.path, tmp_path / "export")
    assert "small" not in (tmp_path / "export" / "README.md").read_text(encoding="utf-8")
    shutil.move("small", "moved")
    with pytest.raises(UserError, match=r"weaver\.params\.model_name: there is no folder"):
        dreamloom.load(tmp_path / "export")
    loaded = dreamloom.load(tmp_path / "export", {"weaver.params.model_name": "moved"})
    assert loaded.sample(text="say 1") == run.sample(text="say 1")
    assert loaded.evaluate() == pytest.approx(final_scores(run), abs=1e-4)


@pytest.mark.parametrize("task", [{}, DIALOGUE], ids=["one turn", "several"])
def test_supervised_training_lowers_the_loss(language_model, tmp_path, task):
    run = train_language(language_model, tmp_path, task | ONLY | {"memory.supervised_updates": 30})
    assert change(run, "weaver", "loss") < -0.5


@pytest.mark.parametrize(("task", "gain"), [({}, 0.15), (DIALOGUE, 0.3)], ids=["one turn", "several"])
def test_grpo_raises_a_simple_reward(language_model, tmp_path, task, gain):
    settings = {"memory.grpo_updates": 30, "grpo.group_size": 16, "grpo.training.scheduler.base_lr": 0.03}
    run = train_language(language_model, tmp_path, task | ONLY | settings | {"reasoner.max_new_tokens": 2})
    assert change(run, "grpo", "reward") > gain


@pytest.mark.parametrize("task", [{}, DIALOGUE], ids=["one turn", "several"])
def test_the_penalty_makes_the_trigger_fire_less(language_model, tmp_path, task):
    settings = {"memory.trigger_updates": 10, "memory.sparsity": 10, "trigger.training.scheduler.base_lr": 0.03}
    found = final_scores(train_language(language_model, tmp_path, task | ONLY | settings))
    assert found["insertions"] < 0.5 * found["insertions_always_firing"]


def test_an_invalid_action_costs_a_turn_and_is_counted(language_model, tmp_path):
    settings = {"reasoner.temperature": 3.0, "eval.episodes": 20, "grpo.passes": 2}
    run = train_language(language_model, tmp_path, DIALOGUE | settings)
    turns = [turn for line in transcripts(run) for turn in line["turns"]]
    assert final_scores(run)["invalid_actions"] == sum(turn["reply"][:1].isdigit() for turn in turns) > 0
    assert all(len(line["turns"]) == 3 for line in transcripts(run) if not line["success"])


def test_each_batch_of_rollouts_serves_grpo_passes_updates(language_model, tmp_path):
    run = train_language(language_model, tmp_path, ONLY | {"memory.grpo_updates": 5, "grpo.passes": 2})
    rewards = [row["reward"] for row in metrics(run.path, "grpo")]
    assert rewards[0] == rewards[1] != rewards[2] == rewards[3] != rewards[4]
    assert last_state(run.path)["problem_sampler"]["drawn"] == 3 * 2


def test_an_export_and_the_report_hold_no_prompt_answer_or_path(language_model, tmp_path):
    (folder := tmp_path / "secret").mkdir()
    rows = [{"question": f"secret {n}", "answer": "secret"} for n in range(30)]
    params = {"documents": write_lines(folder / "notes.jsonl", [{"text": "secret"}])}
    task = {"task.target": "search", "task.params": params, "dataset.data_dir": write_lines(folder / "a.jsonl", rows)}
    task |= ONLY | {"memory.supervised_updates": 1, "reasoner.system_prompt": "secret", "task.max_turns": 1}
    run = train_language(language_model, tmp_path / "run", task)
    for file in [*export(run.path, tmp_path / "export"), run.path / "report.html"]:
        assert not any(text.encode() in file.read_bytes() for text in ("secret", str(tmp_path), language_model)), file


def test_it_trains_in_a_world_model_and_is_scored_in_the_real_environment(language_model, tmp_path, monkeypatch):
    world, steps = train_joint(tmp_path / "world", {"env.id": "toys:Dot-v0"}), []
    monkeypatch.setattr(
        "toys.Dot.step", lambda self, action: steps.append(action) or (self.frame(), 0, True, False, {})
    )
    params = {"simulator": str(world.path), "describe": "talking:describe_dot", "actions": ["a", "b", "c"]}
    task = {"task.target": "gymnasium", "task.params": params, "env.id": "toys:Dot-v0", "memory.attempts": 3}
    run = train_language(language_model, tmp_path / "run", task | ONLY | {"memory.supervised_updates": 2})
    valid = [turn for each in ("memory", "no_memory") for line in transcripts(run, each) for turn in line["turns"]]
    # Each real step was the evaluation's: the agents' valid replies, and four random episodes.
    assert len(steps) == sum(not turn["invalid"] for turn in valid) + 4
    assert final_scores(run)["env_steps"] >= 2 * 2 * 3 and metrics(run.path, "weaver")[0]["replies"] > 0


def test_the_report_marks_insertions_and_keeps_text_as_text(language_model, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"question": f"<img src={n}>", "answer": "<u>"} for n in range(30)])
    train_language(language_model, tmp_path / "run", ONLY | {"task.target": "table", "dataset.data_dir": path})
    assert "img src" not in (tmp_path / "run" / "report.html").read_text()
    page = write_report([Summary.read(tmp_path / "run")], tmp_path / "shown.html", with_data=True).read_text()
    assert '<p class="reply"><span class="woven">' in page and "&lt;img src=" in page and "<u>" not in page


def test_what_any_earlier_run_trained_on_is_never_scored_and_changed_data_is_noticed(language_model, tmp_path, caplog):
    rows = [{"question": f"q{n}", "answer": "a"} for n in range(12)]
    data = {"task.target": "table", "dataset.data_dir": write_lines(tmp_path / "a.jsonl", rows), "dataset.heldout": 0.5}
    data |= ONLY | {"reasoner.max_new_tokens": 1, "eval.num_samples": 12}
    first = train_language(language_model, tmp_path / "1", data | {"memory.supervised_updates": 6})
    assert "differs" not in caplog.text

    def scored(run):
        return {line["turns"][0]["user"].split()[-1] for line in transcripts(run)}

    export(first.path, tmp_path / "export")
    other = {"weaver.ckpt": tmp_path / "export", "dataset.seed": 1, "task.params.instruction": "say"}
    second = train_language(language_model, tmp_path / "2", data | other)
    assert scored(second) <= scored(first) and "held-out problems, which are left out" in caplog.text
    everything = {"dataset.heldout": 0.9, "dataset.seed": 2}
    assert dreamloom.load(second.path, everything).evaluate()["problems"] <= len(scored(first))
    caplog.clear()
    write_lines(tmp_path / "a.jsonl", [row | {"answer": "b"} for row in rows])
    dreamloom.load(first.path).evaluate()
    assert "The task's data differs" in caplog.text


def test_mistakes_are_refused_before_a_folder_is_made(language_model, tmp_path):
    rows = [{"question": f"q{n}" * (200 if n == 6 else 1), "answer": "a"} for n in range(30)]
    long = {"task.target": "table", "dataset.data_dir": write_lines(tmp_path / "a.jsonl", rows)}
    listed = write_lines(tmp_path / "b.jsonl", [{"question": f"t{n}", "answer": ["assert f()"]} for n in range(30)])
    tests = long | {"dataset.data_dir": listed, "task.params.scorer": "talking:same_length"}
    for overrides, message in (
        (long, r"a.jsonl, line 7 has 4\d\d tokens.*context length of 256"),
        ({"task.target": "tabel"}, "Did you mean 'table'"),
        ({"task.target": "talking.TEMPLATE"}, "no StaticTask or DynamicTask subclass"),
        ({"task.target": "dreamloom.DynamicTask"}, "must define reset, step"),
        ({"reasoner.model_name": str(tmp_path)}, "reasoner.model_name"),
        ({"grpo.group_size": 1}, "at least 2"),
        ({"env.action_repeat": 2, "dataset.seed": 1}, r"does not use (?=.*env\.action_repeat)(?=.*dataset\.seed)"),
        ({"training.epochs": 3}, r"does not use training\.epochs"),
        ({"weaver.target": "lora", "weaver.params": {}}, r"does not use memory\.trigger_updates"),
        (tests | {"task.params.heldout": long["dataset.data_dir"], "dataset.heldout": 0.3}, r"use dataset\.heldout"),
        (tests, r"task\.params\.solution_column"),
    ):
        with pytest.raises(UserError, match=message):
            dreamloom.train("memory", language_settings(language_model) | overrides, tmp_path / "run")
        assert not (tmp_path / "run").exists()
