"""Writing an export: weights, config, scores, model card and ONNX files. docs/formats.md describes it."""

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any

import gymnasium as gym

from dreamloom import api as load
from dreamloom.agents.offline import write_trained
from dreamloom.agents.onnx import Exportable, Graph, PolicyStep, model_step, write_graph
from dreamloom.agents.run import AgentRun
from dreamloom.api import read_config
from dreamloom.config.checks import matches
from dreamloom.config.layers import flatten, to_yaml
from dreamloom.config.schema import BUILT_SECTIONS, SECTIONS, Config
from dreamloom.config.sharing import LEFT_OUT, PRETRAINED, left_out, shareable
from dreamloom.config.targets import find_class
from dreamloom.core.files import write_text
from dreamloom.core.imports import import_extra
from dreamloom.core.seeds import seeded
from dreamloom.envs import atari
from dreamloom.models.registry import builtin
from dreamloom.report.page import render
from dreamloom.report.summary import Summary, read_scores
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, write_checkpoint
from dreamloom.training.folders import NEW, writing
from dreamloom.training.local_models import remember_folders
from dreamloom.training.run import StoredRun
from dreamloom.training.trust import mark_trusted

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4
KEPT = ("spec", "env_steps", "seconds", "dataset_info", "step", "dataset_digests", "problem_sampler")
PUBLIC_SIMULATORS = ("gymnasium", "gymnasium_robotics", "ale_py", "minigrid", "dreamloom")  # packages


def export(
    path: str | Path, out: Path, onnx: bool = True, trust_code: bool = False, starting_frames: bool = False
) -> list[Path]:
    """Write an export and return its files. None appears in `out` until all are written."""
    with writing(out, NEW) as folder:
        run = load(path, ["training.device=cpu"], trust_code=trust_code)
        if onnx and isinstance(run, AgentRun):
            import_extra("onnxscript", "export", "Writing ONNX (--no-onnx does without)")
        with seeded(0):
            _write(run, folder, onnx, starting_frames or _is_public_simulator(run.config))
        files = [out / file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    if not trust_code:  # The export names the code that the run named, without its private arguments.
        mark_trusted(read_config(out, trust_code=True))
    return sorted(files)


def _write(run: StoredRun, folder: Path, onnx: bool, starting_frames: bool) -> None:
    targets = {name: getattr(run.config, name).target for name in BUILT_SECTIONS}
    classes = {name: find_class(target, name, builtin(name), (object,)) for name, target in targets.items() if target}
    state, config = run.read_checkpoint(), shareable(run.config, classes)
    config.training.device, config.eval.eval_model = "auto", False
    scores, problem = read_scores(run.path)
    if problem:
        logger.warning("%s The export has no scores.", problem)
        scores = {}
    kept: dict[str, Any] = {name: state[name] for name in KEPT if name in state} | {"skipped": {"reasons": []}}
    scores.pop("examples", None)
    if "dataset_info" in kept:
        kept["dataset_info"] = kept["dataset_info"] | {"examples": []}
    for name in (name for name in SECTIONS if name in state):
        given = bool(getattr(getattr(run.config, SECTIONS[name]), "ckpt", None))
        kept[name] = {"ema": state[name]["ema"], "updates": state[name]["updates"] or int(given)}
    steps: list[Exportable] = []
    if isinstance(run, AgentRun):
        if run.world_model is not None:
            starts = run.simulator.initial_states
            kept["starts"] = (starts if starting_frames else starts.without_frames()).state_dict()
            steps.append(model_step(run.simulator))
        steps += [PolicyStep(run.agent, run.ctx.spaces)] if run.policy is not None else []
    if scores and abs(scores.get("train_seconds", 0) - state["seconds"]) > 1e-6:
        logger.warning("The run has trained on since it was scored, so the export has no scores.")
        scores = {}
    write_checkpoint(folder / EXPORTED_WEIGHTS, kept)
    if isinstance(run, AgentRun):
        write_trained(run.path, folder)
    write_text(folder / "config.yaml", to_yaml(config))
    if scores:
        write_text(folder / "eval" / "scores.json", json.dumps(scores, indent=2) + "\n")
    has_text = "text" in (config.conditioning.type, state.get("dataset_info", {}).get("condition"))
    names = [config.stage_1.params.get("encoder_name", ""), config.conditioning.text_encoder.model_name * has_text]
    names += [config.reasoner.model_name, config.weaver.params.get("model_name"), config.stage_1.params.get("vae_type")]
    fetched = [name for name in names if name]
    settings = dict(flatten(dataclasses.asdict(run.config)))
    if folders := {key: settings[key] for key in left_out(config) if matches(key, PRETRAINED)}:
        remember_folders(folder, folders)
        logger.warning("On another machine, the export needs the folder of its model as %s.", ", ".join(folders))
    card = {
        "run": Summary.read(folder),
        "recipe": config.recipe,
        "weights": sum(value.numel() for name in SECTIONS if name in kept for value in kept[name]["ema"].values()),
        "playable": run.world_model is not None,
        "fetched": [_as_text(name) for name in fetched if name != LEFT_OUT],
        "graphs": [graph for step in steps if onnx and (graph := _graph(step, folder))],
    }
    write_text(folder / "README.md", render("card.md", text=_as_text, **card))


def _graph(step: Exportable, folder: Path) -> Graph | None:
    try:
        graph = write_graph(step, folder)
    except OSError:
        raise
    except Exception as error:  # A user's own model may use anything, and the exporter's errors share no base class.
        reason = (str(error.__cause__ or error).strip().splitlines() or [""])[0][:200]
        logger.warning("%s is left out, since the model cannot be written as ONNX: %s", step.file, reason)
        (folder / step.file).unlink(missing_ok=True)
        return None
    if graph.difference is not None and not graph.difference <= TOLERANCE:
        logger.warning("On random input, %s differs from torch by %.2g.", step.file, graph.difference)
    return graph


def _is_public_simulator(config: Config) -> bool:
    """Whether anyone can make the run's first frames: it played in a known simulator, with no text in its kwargs."""
    module, _, name = config.env.id.rpartition(":")
    if config.dataset.is_set or not all(isinstance(value, int | float) for value in config.env.kwargs.values()):
        return False
    if not module and (name.startswith("dm_control/") or (config.env.atari_protocol and atari.find_rom(name))):
        return True
    entry = gym.registry[name].entry_point if name in gym.registry and not module else module
    return re.split(r"[.:]", entry.__module__ if callable(entry) else str(entry))[0] in PUBLIC_SIMULATORS


def _as_text(value: object) -> str:
    """Escape a value for Markdown."""
    return re.sub(r"([\\`*_\[\]<>|!#&])", r"\\\1", " ".join(str(value).split()))
