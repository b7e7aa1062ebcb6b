"""The commands. Each imports torch and what needs it when it runs, so that `--help` is quick."""

import contextlib
import functools
import importlib.metadata
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import dreamloom
from dreamloom.config import catalog
from dreamloom.core.errors import MAX_CHARACTERS, NO_ROOM, UserError, one_line
from dreamloom.core.memory import MAX_COUNT, limiting_memory
from dreamloom.report.progress import showing
from dreamloom.training.folders import FILE, writing

TRACEBACK_VARIABLE = "DREAMLOOM_TRACEBACK"

app = typer.Typer(
    help="Turn an environment or recordings into a fast, learned simulator and train agents in it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

data = typer.Typer(help="Work with recordings and episode stores.", no_args_is_help=True)
app.add_typer(data, name="data")


def _overrides(example: str) -> Any:
    return typer.Argument(metavar="[KEY=VALUE]...", help=f"Such as {example}.")


RunFolder = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run's folder, an export, a Hugging Face repository that holds one, an image config with weights, "
        "or a released agent's file.",
    ),
]
Overrides = Annotated[list[str] | None, _overrides("eval.episodes=8")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Import the code that the stored run names.")]
Seeds = Annotated[str, typer.Option(help="Such as 1,2,3.")]
SmokeRuns = Annotated[bool, typer.Option("--smoke", help="Shrink every run to seconds.")]


def _out(meaning: str) -> Any:
    """Return an --out option that expands ~, which a shell does not do in --out=~/runs."""
    return typer.Option(help=meaning, callback=lambda path: path and Path(path).expanduser())


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dreamloom {importlib.metadata.version('dreamloom')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Handle the options that come before a command, and show the command's messages."""
    context.with_resource(showing(context.invoked_subcommand != "train"))  # `train` shows only those of rank 0.


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the packaged recipes; with a name, print its YAML."""
    if name is not None:
        print(catalog.recipe_path(name).read_text(encoding="utf-8"), end="")
        return
    for recipe, summary in catalog.recipes().items():
        print(f"{recipe:<21}{summary}")


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE|FILE.yaml", help="See 'dreamloom recipes'.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, _out("The run's folder. One that holds a run is resumed.")] = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Shrink every stage to seconds.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Train a recipe and evaluate the result."""
    _check_keys(overrides, recipe)
    dreamloom.train(recipe, overrides, out, smoke=smoke, trust_code=trust_code)


@app.command("eval")
def evaluate(
    run: RunFolder, overrides: Overrides = None, as_json: AsJson = False, trust_code: TrustCode = False
) -> None:
    """Score a run beside its baselines."""
    from dreamloom.report.scores import describe_scores

    opened = functools.cache(lambda: _load(run, overrides, trust_code))
    _print(lambda: opened().evaluate(), lambda scores: describe_scores(scores, opened().path), as_json)


@app.command()
def score(
    run: RunFolder,
    policies: Annotated[
        list[str], typer.Argument(metavar="POLICY...", help="A run or an export, my_module:my_policy, or random.")
    ],
    episodes: Annotated[int, typer.Option(min=2, max=MAX_COUNT)] = 32,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    start: Annotated[str | None, typer.Option(help="A picture or an .npz file to begin at, or real.")] = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Rank policies by their returns in a run's simulator."""
    from dreamloom.cli.score import score_policies

    _print(lambda: score_policies(run, policies, episodes, seed, trust_code, start), "ranking.txt", as_json)


@app.command()
def sample(
    run: RunFolder,
    overrides: Annotated[list[str] | None, _overrides("guidance.cfg.scale=3")] = None,
    out: Annotated[Path | None, _out("A file such as a.png, a.mp4 or a.gif, or a folder. A reply needs none.")] = None,
    label: Annotated[str | None, typer.Option(help="A class's name or number.")] = None,
    text: Annotated[str | None, typer.Option(help="A caption, an instruction or a prompt.")] = None,
    seed: int = 0,
    count: Annotated[int, typer.Option(min=1, max=MAX_COUNT)] = 1,
    trust_code: TrustCode = False,
) -> None:
    """Make pictures with a generator or clips with a world model, or have a language agent answer a prompt."""

    with writing(out, FILE) if out else contextlib.nullcontext():
        opened = _load(run, overrides, trust_code)
        print(*opened.write_samples(out, count, label=label, text=text, seed=seed), sep="\n")


@app.command()
def play(
    run: RunFolder,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8765,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs --token.")] = "127.0.0.1",
    token: Annotated[str | None, typer.Option(envvar="DREAMLOOM_TOKEN", help="A secret that visitors need.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A further name that the page is reached by.")] = None,
    max_players: Annotated[int, typer.Option(min=1)] = 8,
    demonstrations: Annotated[
        Path | None, typer.Option(help="The episode store for saved play. By default RUN/demonstrations.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Play inside the model, or prompt a generator, in a browser."""
    from dreamloom.studio.access import Access
    from dreamloom.studio.serve import serve

    access = Access(host, token, allow_host or [])
    serve(lambda: _load(run, overrides, trust_code), access, port, max_players, demonstrations)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Several are compared.")],
    out: Annotated[Path | None, _out("By default report.html: in the run, or for several here.")] = None,
    with_data: Annotated[
        bool,
        typer.Option("--with-data", help="Embed frames, values and texts of the run's data, which may be private."),
    ] = False,
) -> None:
    """Write one HTML file that shows a run, or compares several."""
    from dreamloom.report.page import write_report
    from dreamloom.report.summary import Summary

    summaries = [Summary.read(path) for path in dict.fromkeys(run.expanduser().resolve() for run in runs)]
    out = out or (runs[0] if len(summaries) == 1 else Path())
    out = out / "report.html" if out.is_dir() else out
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must be a folder or a file that ends in .html, but is {out}.")
    with writing(out, FILE):
        print(write_report(summaries, out, with_data))


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, _out("A new or an empty folder.")],
    onnx: Annotated[bool, typer.Option(help="Also write the policy and a step of the world model as ONNX.")] = True,
    starting_frames: Annotated[
        bool, typer.Option("--starting-frames", help="Include episodes' first frames and states, which may be private.")
    ] = False,
    text: Annotated[list[str] | None, typer.Option(help="An instruction for policy.onnx. Repeat it for more.")] = None,
    floats: Annotated[bool, typer.Option("--float-frames", help="policy.onnx takes frames from 0 to 1.")] = False,
    channels_first: Annotated[bool, typer.Option("--channels-first", help="policy.onnx takes C×H×W frames.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a small folder to share: weights, config, model card and ONNX files."""
    from dreamloom.cli.export import export

    print(*export(run, out, onnx, trust_code, starting_frames, text or (), floats, channels_first), sep="\n")


@app.command()
def bench(run: RunFolder, overrides: Overrides = None, as_json: AsJson = False, trust_code: TrustCode = False) -> None:
    """Measure the speed of imagination against this machine's matmul rate."""
    _print(lambda: _load(run, overrides, trust_code).bench(), "speed.txt", as_json)


@app.command()
def atari100k(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE|FILE.yaml", help="Such as atari-full.")],
    out: Annotated[Path, _out("The folder of all the runs. One that holds some is resumed.")],
    overrides: Overrides = None,
    games: Annotated[str | None, typer.Option(help="Such as Boxing,Pong. By default all 26.")] = None,
    seeds: Seeds = "1,2",
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time, which share the cores.")] = 1,
    smoke: SmokeRuns = False,
) -> None:
    """Train on Atari games and seeds, and write the table of human-normalised scores."""
    from dreamloom.cli.benchmarks.atari100k import run_suite

    print(run_suite(recipe, overrides or [], games, seeds, out, jobs, smoke))


@app.command()
def control100k(
    out: Annotated[Path, _out("The folder of all the runs. One that holds some is resumed.")],
    overrides: Overrides = None,
    recipe: Annotated[str, typer.Option(metavar="RECIPE|FILE.yaml", help="Such as dreamer.")] = "control",
    tasks: Annotated[
        str | None,
        typer.Option(help="Such as hopper or crafter, or a group: state, more-state, pixels, mujoco, sparse, memory."),
    ] = None,
    seeds: Seeds = "1,2",
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time, with one thread each.")] = 1,
    baseline: Annotated[
        bool, typer.Option("--baseline", help="Also train Stable-Baselines3, within each run's CPU time and steps.")
    ] = False,
    smoke: SmokeRuns = False,
) -> None:
    """Train a recipe on the control benchmark's tasks and seeds, and write the table of scores."""
    from dreamloom.cli.benchmarks.control100k import run_suite

    print(run_suite(overrides or [], tasks, seeds, out, jobs, baseline, smoke, recipe))


@app.command()
def sweep(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE|FILE.yaml", help="See 'dreamloom recipes'.")],
    out: Annotated[Path, _out("The folder of all the runs. One that holds some is resumed.")],
    overrides: Overrides = None,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Repeat it for a grid.")] = None,
    seeds: Seeds = "1,2",
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time, which share the cores.")] = 1,
    metric: Annotated[str | None, typer.Option(help="The score to compare, such as success_rate.")] = None,
    smoke: SmokeRuns = False,
) -> None:
    """Train a recipe on a grid of config values and seeds, and write the table of scores."""
    from dreamloom.cli.benchmarks.sweep import run_sweep

    print(run_sweep(recipe, overrides or [], vary or [], seeds, out, jobs, metric, smoke))


Recordings = Annotated[Path, typer.Argument(metavar="PATH", help="Videos, or a data set in a format that is known.")]
ReaderOverrides = Annotated[list[str] | None, _overrides("dataset.params.fps=10")]


@data.command()
def inspect(path: Recordings, overrides: ReaderOverrides = None, as_json: AsJson = False) -> None:
    """Summarise recordings, pictures, an episode store or a table of problems: what is used, skipped or wrong."""
    from dreamloom.cli.datasets import inspect

    _print(lambda: inspect(path, overrides), "dataset.txt", as_json)


@data.command("import")
def import_(
    path: Recordings,
    out: Annotated[Path, _out("The episode store. An unfinished import into it goes on.")],
    overrides: ReaderOverrides = None,
) -> None:
    """Convert recordings into an episode store, for dataset.data_dir."""
    from dreamloom.cli.datasets import import_dataset

    print(import_dataset(path, out, overrides))


@data.command()
def label(
    path: Recordings,
    out: Annotated[Path, _out("A new episode store.")],
    overrides: ReaderOverrides = None,
    actions: Annotated[int, typer.Option(min=2, max=32, help="The number of latent actions.")] = 9,
    goal: Annotated[Path | None, typer.Option(help="A picture. Frames that are nearer to it get more reward.")] = None,
) -> None:
    """Infer actions for the episodes that have none, or rewards from a goal picture, into an episode store."""
    from dreamloom.cli.label import label_dataset

    print(label_dataset(path, out, overrides, actions, goal))


@data.command()
def record(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, module:Id or Atari game.")],
    out: Annotated[Path, _out("The episode store. One that exists is added to.")],
    overrides: Annotated[list[str] | None, _overrides("env.steps=5000")] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Record this many episodes, in place of env.steps.")
    ] = None,
    policy: Annotated[Path | None, typer.Option(metavar="RUN", help="Play this run's policy, not at random.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Save episodes of a random or a trained policy, for dataset.data_dir."""
    from dreamloom.cli.record import record

    print(record(env, out, overrides, episodes, policy, trust_code))


def _load(run: str, overrides: list[str] | None, trust_code: bool) -> Any:
    _check_keys(overrides)
    return dreamloom.load(run, overrides, trust_code=trust_code)


def _check_keys(overrides: list[str] | None, recipe: str = "control") -> None:
    """Refuse an unknown key or a bad value before torch is imported. Those do not depend on the recipe or the data."""
    from dreamloom.config.layers import parse_overrides
    from dreamloom.config.resolve import ConfigLayers, read_request
    from dreamloom.training.migrations import upgrade_config

    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable()  # The config is read again, with its warnings.
        layers = ConfigLayers(upgrade_config(read_request(recipe)), parse_overrides(overrides))
    if "${" not in repr(layers.asked):  # It may refer to a key that only the data or a stored run supplies.
        layers.peek(*layers.asked)


def _print(measure: Callable[[], dict[str, Any]], describe: str | Callable[[Any], str], as_json: bool) -> None:
    """Print a result as JSON or as text. `describe` is a function, or the name of a template."""
    from dreamloom.report.formatting import render

    with contextlib.redirect_stdout(sys.stderr):  # What a user's environment prints must not end up in the JSON.
        result = measure()
    print(json.dumps(result) if as_json else describe(result) if callable(describe) else render(describe, result))


def _explain(error: Exception) -> tuple[str, int]:
    """Return the message and the exit status: 2 where the user can remove the cause, and 1 for an unexpected error."""
    if isinstance(error, UserError):
        return str(error), 2
    if isinstance(error, OSError) and error.strerror and (error.filename or error.errno in NO_ROOM):
        advice = "Free some space, or set TMPDIR" if error.errno in NO_ROOM else "Check its path and permissions"
        return f"{str(error.filename or 'A file')[:MAX_CHARACTERS]} cannot be used: {error.strerror}. {advice}.", 2
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename}, line {frame.lineno}"
    return f"{one_line(error)} (in {place}). {TRACEBACK_VARIABLE}=1 shows the traceback.", 1


def main() -> None:
    try:
        with limiting_memory():
            app(prog_name="dreamloom")
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0"):
            raise
        message, status = _explain(error)
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(status)
