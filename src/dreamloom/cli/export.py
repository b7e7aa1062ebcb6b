"""Writing an export: weights, config, scores, model card and ONNX files. docs/formats.md describes it."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from dreamloom import api
from dreamloom.agents.conditions import reads_text, with_text
from dreamloom.agents.controller import NO_TEXT
from dreamloom.agents.offline import write_trained
from dreamloom.agents.onnx import INITIAL_STATE, Frames, ModelStep, PolicyStep, write_graph
from dreamloom.agents.run import AgentRun
from dreamloom.config.layers import to_yaml
from dreamloom.config.registry import class_of
from dreamloom.config.schema import BUILT_SECTIONS, SECTIONS, Config
from dreamloom.config.sharing import left_out, remember_folders, shareable, texts_in
from dreamloom.core.errors import UserError, import_extra
from dreamloom.core.files import write_text
from dreamloom.core.interfaces import without_padding
from dreamloom.core.seeds import seeded
from dreamloom.data.replay import spread
from dreamloom.data.store import EpisodeStore
from dreamloom.nn.pixels import scaled, shrunk
from dreamloom.report.formatting import render
from dreamloom.report.summary import Summary, inferred_labels, is_public, read_scores
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, write_checkpoint
from dreamloom.training.folders import NEW, writing
from dreamloom.training.run import StoredRun
from dreamloom.training.trust import mark_trusted

logger = logging.getLogger(__name__)

SAMPLED_FRAMES = 512
SHARED_TEXTS = ("split", "condition", "model_labelled", "selected_by")  # among the scores
KEPT = ("spec", "env_steps", "seconds", "dataset_info", "step", "dataset_digests", "image_ids", "problem_sampler")


def export(
    path: str | Path,
    out: Path,
    onnx: bool = True,
    trust_code: bool = False,
    starting_frames: bool = False,
    texts: Sequence[str] = (),
    float_frames: bool = False,
    channels_first: bool = False,
) -> list[Path]:
    """Write an export, log what is inside, and return its files. None appears in `out` until all are written."""
    with writing(out, NEW) as folder:
        run = api.load(path, ["training.device=cpu"], trust_code=trust_code)
        if onnx and isinstance(run, AgentRun):
            import_extra("onnxscript", "export", "Writing ONNX (--no-onnx does without)")
        step, acts = None, isinstance(run, AgentRun) and run.policy is not None
        if (texts or float_frames or channels_first) and not (onnx and acts):
            raise UserError("--text, --float-frames and --channels-first shape policy.onnx, and none is written here.")
        with seeded(0):
            if acts and isinstance(run, AgentRun):
                if texts and not reads_text(run.agent):
                    raise UserError(f"{NO_TEXT}. Drop --text.")
                step = PolicyStep(run.agent, run.ctx.spaces, Frames(_source_sizes(run), float_frames, channels_first))
            contents = _write(run, folder, onnx, starting_frames, step, texts)
        files = [out / file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    if not trust_code:  # The export names the code that the run named, without its private arguments.
        mark_trusted(api.read_config(out, trust_code=True))
    logger.info("%s", contents)
    return sorted(files)


def _source_sizes(run: AgentRun) -> dict[str, tuple[int, int]]:
    """Return the size in the recordings of each camera that the import could resize. An export has only the stored."""
    spec = run.ctx.spec
    sizes: dict[str, Any] = {
        key: spec.observations[key].shape[:2] for key in spec.cameras if "action_names" in spec.spaces
    }
    for metadata in () if run.is_export or not sizes else EpisodeStore(run.path / "episodes").all_metadata():
        sizes |= metadata.get("source_sizes", {})
    return sizes


def _write(
    run: StoredRun, folder: Path, onnx: bool, starting_frames: bool, step: PolicyStep | None, texts: Sequence[str]
) -> str:
    """Write the files, and return the list of what they hold."""
    models = [each for each in (run.autoencoder, run.world_model, run.policy) if isinstance(each, nn.Module)]
    modules = list(nn.ModuleList(models).modules())
    recorded = run.config.dataset.is_set or run.config.dataset.demonstrations
    coarse = [] if starting_frames or not recorded else _remove_pictures(run, modules)
    kept, config, starts, graphs = _checkpoint(run), _config(run), None, []
    if isinstance(run, AgentRun):
        for name, module in run.agent.modules.items():
            kept[name]["ema"] = module.state_dict()  # with any mean pictures coarsened
        if run.world_model is not None:
            starts = run.simulator.initial_states
            starts = starts if starting_frames or is_public(run.config) else starts.without_frames()
            kept["starts"] = starts.state_dict()
            graphs += [write_graph(ModelStep(run.simulator), folder)] if onnx else []
        if onnx and step and (graph := write_graph(step, folder)):
            graphs.append(graph)
            rows = len(texts) or 1
            state = step.initial_state(with_text(run.agent, texts, rows) if texts else run.agent, rows)
            np.savez(folder / INITIAL_STATE, allow_pickle=False, **{name: each.numpy() for name, each in state.items()})
        write_trained(run.path, folder)
    write_checkpoint(folder / EXPORTED_WEIGHTS, kept)
    write_text(folder / "config.yaml", to_yaml(config))
    remember_folders(folder / EXPORTED_WEIGHTS, run.config, config)
    if scores := _scores(run, kept["seconds"]):
        write_text(folder / "eval" / "scores.json", json.dumps(scores, indent=2) + "\n")
    card = {
        "run": Summary.read(folder),
        "text": _as_text,
        "weights": sum(value.numel() for name in SECTIONS if name in kept for value in kept[name]["ema"].values()),
        "reads_text": "text" in (config.conditioning.type, kept.get("dataset_info", {}).get("condition")),
        "starts": starts,
        "pictures": _described(modules, "stored_pictures") + _described(modules, "mean_picture"),
        "coarse": coarse,
        "compact": hasattr(run.autoencoder, "encode_compact"),
        "inferred": inferred_labels(run.path),
        "needed": [*(f"env.kwargs.{name}" for name in config.env.required_kwargs), *left_out(config)],
        "step": step,
        "follows_text": step is not None and reads_text(step.agent),
        "texts": list(texts),
        "literal": ascii,
        "graphs": list(filter(None, graphs)),
    }
    write_text(folder / "README.md", render("card.md", card) + "\n")
    return render("contents.md", card | {"text": str})


def _described(modules: list[nn.Module], attribute: str) -> list[str]:
    return sorted({getattr(module, attribute) for module in modules if hasattr(module, attribute)})


def _remove_pictures(run: StoredRun, modules: list[nn.Module]) -> list[str]:
    """Coarsen each mean picture that shows a scene, and return those cameras. Refuse models that need such pictures."""
    needed, means, scenes = _described(modules, "stored_pictures"), _described(modules, "mean_picture"), {}
    if means and isinstance(run, AgentRun) and not run.is_export:
        replay = run.ctx.stored_replay(run.agent)
        sample = replay.observations(spread(replay.transition_rows, SAMPLED_FRAMES))
        frames = {camera: without_padding(sample, camera) for camera in run.ctx.spec.cameras}
        frames = {camera: each[each.flatten(1).amax(1) > 0] for camera, each in frames.items()}  # Skip absent cameras.
        scenes = {camera: each for camera, each in frames.items() if len(each) and _mean_shows_scene(each)}
    if scenes and not hasattr(run.autoencoder, "coarsen_mean_picture"):
        needed += [f"{each}, which shows the scene of a fixed camera" for each in means]
    if needed:
        raise UserError(
            f"This run's models store pictures from its recordings ({'; '.join(needed)}), and do not work "
            "without them. If frames of the recordings may be shared, pass --starting-frames."
        )
    for camera, each in scenes.items():
        run.autoencoder.coarsen_mean_picture(camera, each)
    return list(scenes)


def _mean_shows_scene(frames: Tensor) -> bool:
    """Return whether the mean frame explains a fifth of the frames' detail, as it does for up to four still scenes."""
    small = shrunk(frames, (64, 64))
    details = small - scaled(scaled(small, (8, 8)), (64, 64))
    return bool(details.mean(0).square().mean() > (details.square().mean() / 5).clamp(min=1e-5))


def _checkpoint(run: StoredRun) -> dict[str, Any]:
    state = run.read_checkpoint()
    kept: dict[str, Any] = {name: state[name] for name in KEPT if name in state} | {"skipped": {"reasons": []}}
    if "dataset_info" in kept:
        kept["dataset_info"] = kept["dataset_info"] | {"examples": []}
    for name in (name for name in SECTIONS if name in state):
        given = bool(getattr(getattr(run.config, SECTIONS[name]), "ckpt", None))
        kept[name] = {"ema": state[name]["ema"], "updates": state[name]["updates"] or int(given)}
    return kept


def _config(run: StoredRun) -> Config:
    targets = {name: getattr(run.config, name).target for name in BUILT_SECTIONS}
    classes = {name: class_of(run.config, name) for name, target in targets.items() if target}
    config = shareable(run.config, classes)
    config.training.device, config.eval.eval_model = "auto", False
    return config


def _scores(run: StoredRun, seconds: float) -> dict[str, Any]:
    """Return the scores of the exported weights, without text from the data, such as the captions of samples."""
    scores, problem = read_scores(run.path)
    if scores and abs(scores["train_seconds"] - seconds) > 1e-6:
        problem = "The run's scores are those of another checkpoint."
    if problem:
        logger.warning("%s The export has no scores.", problem)
        return {}
    if scores and (inferred := inferred_labels(run.path)):
        scores["model_labelled"] = inferred
    return {key: value for key, value in scores.items() if key in SHARED_TEXTS or not any(texts_in(value))}


def _as_text(value: object) -> str:
    """Escape a value for Markdown."""
    return re.sub(r"([\\`*_\[\]<>|!#&])", r"\\\1", " ".join(str(value).split()))
