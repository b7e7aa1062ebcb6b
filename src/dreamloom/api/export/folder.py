"""Writing an export: weights, config, scores, model card and ONNX files. docs/formats.md describes it."""

import copy
import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any

from dreamloom.api.export.graphs import Exportable, Graph, PolicyStep, model_step, write_graph
from dreamloom.api.load import load
from dreamloom.config.catalog import IMAGE_RECIPES, LANGUAGE_RECIPES
from dreamloom.config.layers import to_yaml
from dreamloom.config.schema import MODEL_SECTIONS, SECTIONS, Config, DatasetConfig, WandbConfig
from dreamloom.core.files import write_text
from dreamloom.core.imports import import_extra
from dreamloom.core.seeds import seeded
from dreamloom.recipes.agents.run import AgentRun
from dreamloom.report.page import render
from dreamloom.report.summary import Summary, read_scores
from dreamloom.runs.folders import NEW, writing
from dreamloom.runs.run import StoredRun
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, write_checkpoint

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4
KEPT = ("spec", "env_steps", "seconds", "subject", "step", "listing", "practice")


def export(path: str | Path, out: Path, onnx: bool = True, trust_code: bool = False) -> list[Path]:
    """Write an export and return its files. None appears in `out` until all are written."""
    with writing(out, NEW) as folder:
        run = load(path, ["training.device=cpu"], trust_code=trust_code)
        if onnx and isinstance(run, AgentRun):
            import_extra("onnxscript", "export", "Writing ONNX (--no-onnx does without)")
        with seeded(0):
            _write(run, folder, onnx)
        files = [out / file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    return sorted(files)


def _write(run: StoredRun, folder: Path, onnx: bool) -> None:
    state, config = run.read_checkpoint(), _shareable(run.config)
    scores, problem = read_scores(run.path)
    if problem:
        logger.warning("%s The export has no scores.", problem)
        scores = {}
    kept: dict[str, Any] = {name: state[name] for name in KEPT if name in state} | {"skipped": {"reasons": []}}
    for name in (name for name in SECTIONS if name in state):
        given = bool(getattr(getattr(run.config, SECTIONS[name]), "ckpt", None))
        kept[name] = {"ema": state[name]["ema"], "updates": state[name]["updates"] or int(given)}
    steps: list[Exportable] = []
    if isinstance(run, AgentRun):
        if run.world_model is not None:
            kept["starts"] = run.simulator.initial_states.state_dict()
            steps.append(model_step(run.simulator))
        steps += [PolicyStep(run.agent, run.ctx.spaces)] if run.policy is not None else []
    if scores and abs(scores.get("train_seconds", 0) - state["seconds"]) > 1e-6:
        logger.warning("The run has trained on since it was scored, so the export has no scores.")
        scores = {}
    write_checkpoint(folder / EXPORTED_WEIGHTS, kept)
    write_text(folder / "config.yaml", to_yaml(config))
    if scores:
        write_text(folder / "eval" / "scores.json", json.dumps(scores, indent=2) + "\n")
    has_text = "text" in (config.conditioning.type, state.get("subject", {}).get("condition"))
    names = [config.stage_1.params.get("encoder_name", ""), config.conditioning.text_encoder.model_name * has_text]
    names += [config.reasoner.model_name, config.weaver.params.get("model_name"), config.stage_1.params.get("vae_type")]
    fetched = [name for name in names if name]
    for name in (name for name in fetched if Path(name).is_dir()):
        logger.warning("The export needs the model in %s, which is a folder on this machine.", name)
    card = {
        "run": Summary.read(folder),
        "recipe": config.recipe,
        "weights": sum(value.numel() for name in SECTIONS if name in kept for value in kept[name]["ema"].values()),
        "playable": run.world_model is not None,
        "fetched": [_as_text(Path(name).name if Path(name).is_dir() else name) for name in fetched],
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


def _shareable(config: Config) -> Config:
    """Return the config without this machine's paths and accounts, except the paths of encoders that it needs."""
    config = copy.deepcopy(config)
    dataset, features = config.dataset, config.features
    name = dataset.data_dir and (Path(dataset.data_dir).name or "recordings")
    name = "a mix of recordings" if dataset.mix and config.recipe not in IMAGE_RECIPES else name
    config.dataset = DatasetConfig(
        dataset.target, data_dir=name, condition_type=dataset.condition_type, params=dataset.params
    )
    config.wandb, config.eval.datasets, config.eval.eval_dir, config.eval.eval_model = WandbConfig(), {}, None, False
    config.training.device, features.inception_weights, features.lpips_weights = "auto", None, None
    if config.recipe in LANGUAGE_RECIPES:  # Its data may be on the Hub, and these keys say what is held out.
        config.dataset = dataclasses.replace(dataset, data_dir=_last_part(dataset.data_dir))
        config.task.params = {key: _last_part(value) for key, value in config.task.params.items()}
    config.repa.target_encoder = _last_part(config.repa.target_encoder)
    for section in MODEL_SECTIONS:
        getattr(config, section).ckpt = None
    if config.stage_1.target == "rae":
        config.stage_1.params |= {name: None for name in config.stage_1.params if name.endswith("_path")}
    return config


def _last_part(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _as_text(value: object) -> str:
    """Escape a value for Markdown."""
    return re.sub(r"([\\`*_\[\]<>|!#&])", r"\\\1", " ".join(str(value).split()))
