"""Scorers, the readers of problems, and the built-in dialogues."""

import json
import logging
import random
import re
from pathlib import Path

import datasets
import gymnasium as gym
import pytest
from clips import accounted
from helpers import REAL, needs_real_data
from pictures import write
from talking import write_lines

from dreamloom import UserError
from dreamloom.cli.datasets import inspect
from dreamloom.config.schema import DatasetConfig
from dreamloom.language.tasks import scorers
from dreamloom.language.tasks.base import Questions
from dreamloom.language.tasks.dynamic import GymDialogue, Search, TextArena
from dreamloom.language.tasks.static import Gsm8k, ReasoningGym, Table
from dreamloom.report.formatting import render

ROWS = [{"question": f"Où est, n° {number}?", "answer": str(number)} for number in range(40)]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "cat, dog, owl",
            [
                "cat, dog, owl",
                "Cat,dog,owl.",
                'The reversed list is: ["cat", "dog", "owl"]',
                "1. cat\n2. dog\n3. owl",
                "Sure! Here it is:\n\n**cat, dog, and owl**\n\nAnything else?",
                "cat dog owl",
                "<answer>cat, dog, owl</answer>",
            ],
            ["owl, dog, cat", "cat, dog", "cat, dog, owl, fox", "fox, cat, dog, owl", "cat, dog, owls", ""],
        ),
        (
            "Paris",
            ["paris", "The capital is Paris.", "Paris is the capital.", "Lyon is big. The answer is: Paris"],
            ["It is not Paris.", "Paris or Lyon", "Is it Paris?", "Lyon, Paris, Nice", "Paris Hilton", "Parisian"],
        ),
    ],
)
def test_exact_ignores_format_and_nothing_else(answer, right, wrong):
    assert [reply for reply in right + wrong if scorers.exact(reply, answer)] == right


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "1200",
            ["1,200", "$1200.00", "2 * 600 = 1200.", "#### 1200\nThat took 3 steps.", r"\boxed{1{,}200}", "1.2e3"],
            ["120", "-1200", "1200 and then 5", "The answer is 7, not 1200", "12000", "", "9" * 5000, "1/0"],
        ),
        ("-0.5", ["−0.5", "-1/2", "The answer is -.5 metres in 3 s"], ["0.5", "1-0.5"]),
        ("7", ["seven", "The answer is 3 + 4 = 7"], ["seventy", "17"]),
    ],
)
def test_numeric_compares_values(answer, right, wrong):
    assert [reply for reply in right + wrong if scorers.numeric(reply, answer)] == right


def test_choice_takes_one_letter_or_its_text():
    right = ["B", "(b)", "B. green", "Green.", "A leaf is green.", "A and C are odd. The answer is B"]
    wrong = ["A", "A or B", "red", "B. No, C.", ""]
    assert [reply for reply in right + wrong if scorers.choice(reply, "B", ["red", "green", "blue"])] == right


def pairs(task):
    questions = Questions(task, False).problems
    return {split: [(each.prompt, each.answer) for each in problems] for split, problems in questions.items()}


def table(path, **params):
    return Table(DatasetConfig(data_dir=str(path), heldout=0.3), **params)


def test_every_format_gives_the_same_problems_and_split(tmp_path):
    wanted = pairs(table(write_lines(tmp_path / "a.jsonl", ROWS)))
    assert len(wanted["training"]) > len(wanted["heldout"]) > 0 and sum(map(len, wanted.values())) == len(ROWS)
    (tmp_path / "b.json").write_text(json.dumps(ROWS[::-1]))
    lines = ["sep=;", " Question ;ANSWER", "", *(f"{row['question']};{row['answer']}" for row in ROWS), ";"]
    (tmp_path / "c.CSV").write_text("\r\n".join(lines), encoding="utf-8-sig")
    (made := datasets.Dataset.from_list(ROWS)).to_csv(tmp_path / "d.csv")
    made.to_parquet(tmp_path / "e.parquet")
    made.save_to_disk(tmp_path / "f")
    for name in ("b.json", "c.CSV", "d.csv", "e.parquet", "f"):
        assert pairs(table(tmp_path / name)) == wanted, name
    grown = pairs(table(write_lines(tmp_path / "g.jsonl", [*ROWS, {"question": "new", "answer": "1"}])))
    assert all(set(wanted[split]) <= set(grown[split]) for split in wanted)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"qestion": "a", "answer": "b"}', r"line 1 has no column 'question'.*qestion.*prompt_column"),
        ("a.jsonl", '{"question": "a", "answer": "b"}\n\n{"question": ', "line 3"),
        ("a.jsonl", '{"question": "a", "answer": null}', "line 1: 'answer' must be a text or a number, but is empty"),
        ("a.jsonl", "[1]\n[2]", "line 1 must be an object"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "question,answer\na,b\nc, d,e", "line 3 has 3 cell"),
        ("a.csv", 'question,answer\n"a,b', "line 2 is not valid CSV"),
        ("a.csv", "question,answer\na,Na\nb,?\nc,#REF!", "line 4: 'answer' .* an error value"),
        ("a.ods", "", "no known format"),
        ("a.xlsx", "", "cannot be read"),
        ("a.jsonl", '{"question": "a", "answer": "b", "answer": "c"}', "two values for the key 'answer'"),
        ("a.parquet", "text", "cannot be read"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        table(tmp_path / name)


def test_titles_above_the_header_and_other_files_are_accounted_for(tmp_path):
    wanted = pairs(table(write_lines(tmp_path / "a.jsonl", ROWS)))
    lines = ["Question", "Quiz 3, by Ada;2024", "", "#;Question;Answer"]
    lines += [f"#{n};{row['question']};{row['answer']}" for n, row in enumerate(ROWS)]
    write(tmp_path / "set/train.csv", "\n".join(lines).encode())
    write(tmp_path / "set/notes.pdf", b"")
    assert pairs(table(tmp_path / "set")) == wanted
    summary = inspect(tmp_path / "set", ["task.target=table"])
    assert summary["problems"] == 40 and accounted(summary, "skipped") == {
        "files": {".pdf, not read": 1},
        "rows": {"empty": 1, "titles above the header": 2},
        "columns": {"not chosen in task.params": 1},
    }
    swapped = ["task.params.prompt_column=answer", "task.params.answer_column=#"]
    assert "not chosen in task.params (Question)" in render(
        "dataset.txt", inspect(tmp_path / "set/train.csv", dict(each.split("=") for each in swapped))
    )


def test_overlap_is_refused_or_dropped(tmp_path, caplog):
    write_lines(tmp_path / "train.jsonl", ROWS[:5])
    write_lines(tmp_path / "test.jsonl", [{"question": "OÙ  est, n° 2?", "answer": "2"}, ROWS[9]])
    with pytest.raises(UserError, match=r"1 training problem.*overlap.*train.jsonl, line 3.*test.jsonl, line 1"):
        Questions(table(tmp_path), False)
    with caplog.at_level(logging.WARNING):
        kept = Questions(table(tmp_path), True).problems
    assert sorted(each.answer for each in kept["training"]) == list("0134") and "left out" in caplog.text


@pytest.mark.parametrize("answer", ["B", "b", 1, "green"])
def test_options_are_lettered_however_the_answer_names_one(tmp_path, answer):
    path = write_lines(tmp_path / "a.jsonl", [{"question": "Leaf?", "answer": answer, "options": ["red", "green"]}])
    task = table(path, choices_column="options", heldout=path)
    (problem,) = task.problems("heldout")
    assert (problem.prompt, problem.answer) == ("Leaf?\nA. red\nB. green", "B")
    assert [task.score(problem, reply) for reply in ("green", "A")] == [1, 0]


def test_twins_share_a_split_whatever_their_case_punctuation_or_order_of_options(tmp_path):
    rows = [{"question": f"Is it {n}?", "answer": "x", "options": ["x", "y"]} for n in range(40)]
    rows += [{"question": f"IS  it {n} ", "answer": "x", "options": ["y", "x"]} for n in range(40)]
    found = pairs(table(write_lines(tmp_path / "a.jsonl", rows), choices_column="options"))
    training, heldout = ({re.search(r"\d+", prompt)[0] for prompt, _ in each} for each in found.values())
    assert training and heldout and not training & heldout and sum(map(len, found.values())) == 80


def test_splits_are_found_by_file_name_or_column_and_a_test_split_is_trained_on_only_by_name(tmp_path):
    for name, rows in {"quiz_training": ROWS[:5], "quiz_dev": ROWS[5:7], "quiz_test": ROWS[7:10]}.items():
        write(tmp_path / "set" / f"{name}.json", json.dumps(rows).encode())
    marked = [row | {"Split": "train" if n < 5 else "val" if n < 7 else "Test"} for n, row in enumerate(ROWS[:10])]
    marked[0]["Split"] = " Train."
    found = pairs(table(tmp_path / "set"))
    assert sorted(answer for _, answer in found["heldout"]) == list("789") and len(found["training"]) == 5
    assert pairs(table(write_lines(tmp_path / "a.jsonl", marked))) == found
    assert accounted(inspect(tmp_path / "a.jsonl", []), "skipped") == {"rows": {"of other splits": 2}}
    write(tmp_path / "benchmark" / "test.json", json.dumps(ROWS).encode())
    with pytest.raises(UserError, match=r"splits are: test\. Set dataset\.split"):
        table(tmp_path / "benchmark")
    assert Table(DatasetConfig(data_dir=str(tmp_path / "benchmark"), split="test")).problems("training")
    with pytest.raises(UserError, match=r"dataset\.subsets"):
        Table(DatasetConfig(data_dir=str(tmp_path / "set"), subsets=["hard"]))


@pytest.mark.parametrize(
    ("cells", "refused", "settled", "wanted"),
    [
        ({"prompt": "p"}, {}, {"prompt_column": "prompt"}, ("p", "1")),
        ({"choices": ["x", "y"]}, {}, {"choices_column": []}, ("q", "1")),
        ({"o": ["1", "0"]}, {"choices_column": "o"}, {"answer_form": "index"}, ("q\nA. 1\nB. 0", "B")),
        ({"o": [1, 0]}, {"choices_column": "o"}, {"answer_form": "option"}, ("q\nA. 1\nB. 0", "A")),
    ],
)
def test_what_would_be_a_guess_is_refused_with_its_key(tmp_path, cells, refused, settled, wanted):
    path = write_lines(tmp_path / "a.jsonl", [{"question": "q", "answer": "1"} | cells])
    with pytest.raises(UserError, match=rf"task\.params\.{next(iter(settled))}"):
        table(path, **refused)
    (problem,) = table(path, heldout=path, **refused, **settled).problems("training")
    assert (problem.prompt, problem.answer) == wanted


def test_options_with_labels_of_their_own_are_matched_by_label(tmp_path):
    row = {"question": "q", "answer": "1", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}
    path = write_lines(tmp_path / "a.jsonl", [row])
    assert table(path, choices_column="choices", heldout=path).problems("training")[0].answer == "A"


def test_the_manuals_scorer_runs_the_tests_of_a_code_task(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "memory.md").read_text(encoding="utf-8").partition("### Code tasks")[2]
    row, source, command = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    (tmp_path / "code_scorer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    path = write_lines(tmp_path / "code.jsonl", [json.loads(row) | {"question": f"add {n}"} for n in range(40)])
    params = dict(re.findall(r"task\.params\.(\w+)=(\S+)", command))
    questions = Questions(table(path, **params), False)
    problem = questions.at(0, "heldout")
    scores = {problem.solution: 1, "Here:\n```python\nadd = lambda a, b: a * b\n```\nDone.": 0.5, "exit()": 0, "No.": 0}
    assert {reply: questions.score(problem, reply) for reply in scores} == scores
    monkeypatch.setattr("code_scorer.SECONDS", 0.1)
    assert questions.score(problem, f"import time\ntime.sleep(5)\n{problem.solution}") == 0
    with pytest.raises(UserError, match="'tests' must be a text or a number, but is a list"):
        table(path, answer_column="tests")


def test_a_users_function_scores_and_is_checked(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ROWS)
    questions = Questions(table(path, scorer="talking:same_length"), False)
    problem = questions.at(0, "heldout")
    assert [questions.score(problem, reply) for reply in ("x" * len(problem.answer), "xxx")] == [1, 0]
    with pytest.raises(UserError, match="number from 0 to 1"):
        Questions(table(path, scorer="operator:add"), False).score(problem, "x")
    with pytest.raises(UserError, match="Did you mean 'numeric'"):
        table(path, scorer="numerik")


def test_gsm8k_learns_solutions_and_scores_numbers(tmp_path):
    for split in ("train", "test"):
        write_lines(
            tmp_path / f"{split}.jsonl", [{"question": split, "answer": "2*500=<<2*500=1000>>1000\n#### 1,000"}]
        )
    task = Gsm8k(DatasetConfig(data_dir=str(tmp_path)))
    (problem,) = task.problems("heldout")
    assert (problem.prompt, problem.solution) == ("test", "2*500=1000\n#### 1,000")
    assert [task.score(problem, reply) for reply in ("So she has $1000.", "100")] == [1, 0]


@needs_real_data
def test_each_real_gsm8k_solution_passes_and_a_neighbours_rarely_does():
    task = Gsm8k(DatasetConfig(data_dir=str(REAL / "gsm8k")))
    problems = Questions(task, False).problems["heldout"]
    assert all(task.score(problem, problem.solution) for problem in problems)
    assert sum(map(task.score, problems, [each.solution for each in problems[1:]])) < 0.05 * len(problems)


@pytest.mark.slow
def test_reasoning_gym_is_seeded_and_never_runs_a_reply(tmp_path):
    def make(seed=1, name="word_sequence_reversal", **options):
        return ReasoningGym(DatasetConfig(seed=seed), name, options, size=60)

    assert pairs(make()) == pairs(make()) and not set(pairs(make())["training"]) & set(pairs(make(2))["training"])
    task = make(name="countdown")
    assert task.score(task.problems("training")[0], f"open({str(tmp_path / 'ran')!r}, 'w')") == 0
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match="Did you mean 'chain_sum'"):
        make(name="chainsum")
    with pytest.raises(UserError, match=r"no option 'words'.*max_words"):
        make(words=3)


def test_search_then_answer(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.md").write_text("Owls hunt at night.\r\n\r\nBees dance.")
    write_lines(tmp_path / "notes" / "b.jsonl", [{"text": "Cats sleep."}])
    write_lines(tmp_path / "train.jsonl", [{"question": "What do bees do?", "answer": "dance"}])
    write_lines(tmp_path / "test.jsonl", [{"question": "When does an owl hunt?", "answer": "night"}])
    task = Search(DatasetConfig(data_dir=str(tmp_path)), False, str(tmp_path / "notes"))
    assert task.reset(5, "heldout") == "When does an owl hunt?"
    assert task.step("hello").invalid
    assert task.step(task.expert()).observation == "Owls hunt at night."
    assert task.step('Search: "cat" NEAR( *').observation == "Cats sleep."
    assert task.step("search: ?").observation == "Nothing was found."
    assert [(step.done, step.success) for step in map(task.step, ("answer: noon", task.expert()))] == [
        (True, False),
        (True, True),
    ]


def test_a_textarena_game_is_seeded_and_survives_invalid_moves():
    def play(seed):
        game, low, high, before = TextArena("GuessTheNumber-v0"), 1, 20, random.getstate()
        game.reset(seed, "heldout")
        assert all(step.invalid and not step.done for step in map(game.step, ["pass"] * 3))
        while not (step := game.step(str(guess := (low + high) // 2))).done:
            low, high = (guess + 1, high) if "higher" in step.observation else (low, guess - 1)
        assert step.success and random.getstate() == before
        return guess

    assert play(1) == play(1) != play(2)
    with pytest.raises(UserError, match="one player"):
        TextArena("TicTacToe-v0")


def test_a_gymnasium_environment_as_a_dialogue():
    def lake(**params):
        return GymDialogue(lambda *_: gym.make("FrozenLake-v1", is_slippery=False), **params)

    task = lake(actions=["left", "down", "right", "up"])
    assert task.reset(0, "heldout") == "0"
    assert all(task.step(reply).invalid for reply in ("left or right", "upward", ""))
    steps = [task.step(reply) for reply in ("Down!", "I go down.", "right", "right", "down", "right")]
    assert [step.observation for step in steps] == ["4", "8", "9", "10", "14", "15"]
    assert steps[-1].success and steps[-1].done and not steps[-2].success
    with pytest.raises(UserError, match="4 different names"):
        lake(actions=["a", "b"])
    with pytest.raises(UserError, match="Discrete"):
        GymDialogue(lambda *_: gym.make("Pendulum-v1"))
    with pytest.raises(UserError, match=r"task\.params\.describe"):
        GymDialogue(lambda *_: gym.make("toys:Dot-v0"))
