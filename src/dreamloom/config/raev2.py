"""Translating RAEv2's YAML files, with its defaults for the keys that they omit.

Each key is honoured, named in a warning as not honoured, or refused.
"""

import copy
import dataclasses
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from dreamloom.config.layers import DEFAULTS, Layer, flatten, section_of
from dreamloom.config.schema import Config, EvalDatasetConfig, OptimizerConfig, SchedulerConfig
from dreamloom.core.errors import UserError

logger = logging.getLogger(__name__)

TARGETS = {
    "stage_1": {"stage1.RAE": "rae", "stage1.VAE": "vae"},
    "stage_2": {"stage2.models.DDT.DiTwDDTHead": "ddt", "stage2.models.DDT.DiTwDDTHeadIG": "ddt"},
}
# An unknown key is dropped with a warning in these sections. In the others it could change the weights' meaning.
LENIENT_SECTIONS = ("training", "eval", "dataset", "gan", "sampler", "guidance", "wandb")
TRAINING_SECTIONS = ("training.", "gan.", "dataset.")
WHOLE_DATA_SET = 10**9

# Those of RAEv2's defaults that differ from the schema's.
TRAINING_DEFAULTS = {
    "ema_warmup": False,
    "keep_interval_checkpoints": True,
    "checkpoint_seconds": 1800,  # These models are gigabytes.
}
STAGE_2_DEFAULTS = {
    "stage_2": {"target": "ddt"},
    "transport": {"prediction": "velocity"},
    "conditioning": {
        "text_encoder": {"model_name": "Qwen/Qwen3-0.6B", "max_length": 256},
        "prompt_template": "a photo of a {class_name}",
    },
    "repa": {"target_encoder": "dinov2-vit-b"},
    "misc": {"time_dist_shift_dim": 768 * 16 * 16},
}
DEFAULT_SPLITS = {"blip3o": "short-caption", "mscoco": "val", "mjhq": "val"}
SHARD_TARGETS = ("blip3o", "rendertext-256", "flux-synthetic-256")
TARGETS_WITHOUT_SPLIT = (*SHARD_TARGETS[1:], "arrow-eval")
IMAGENET_NAMES = "src/data/imagenet_classes.py"
DINOV3_FOLDER = "pretrained_models/encoders/dinov3"
METRICS = get_args(get_args(get_type_hints(EvalDatasetConfig)["metrics"])[0])
DECODER_KEYS = {
    "decoder_hidden_size": "decoder_width",
    "decoder_num_hidden_layers": "decoder_depth",
    "decoder_num_attention_heads": "decoder_heads",
    "decoder_intermediate_size": "decoder_mlp_width",
}
PUBLISHED_DECODERS = {
    "vit_mae-base": (512, 8, 16, 2048),
    "ViTB": (768, 12, 12, 3072),
    "ViTL": (1024, 24, 16, 4096),
    "ViTSO": (1152, 28, 16, 4096),
    "ViTXL": (1152, 28, 16, 4096),
}
LOSS_NOTES = {  # by the weight that turns each loss off
    "disc_weight": "gan.arch: the discriminator is dreamloom's own, on the feature network in place of DINO ViT-S/8, "
    "so the decoder trains differently",
    "perceptual_weight": "gan.loss.perceptual_weight: weighs LPIPS only if features.lpips_weights is set. Otherwise it "
    "weighs a distance in the feature network, so the decoder trains differently",
}
FIXED_IN_DECODER = {"hidden_act": "gelu", "qkv_bias": True, "layer_norm_eps": 1e-12}


def is_raev2(layer: Layer) -> bool:
    return any(_has_their_target(layer, name) for name in TARGETS)


def translate(layer: Layer, trains: bool = True) -> Layer:
    """Convert the file, and warn of what is not honoured. Unless it `trains`, training keys are not mentioned."""
    layer = {"recipe": "generate" if "stage_2" in layer else "rae", "inherit": False} | copy.deepcopy(layer)
    defaults: Layer = {"training": dict(TRAINING_DEFAULTS)}
    if notes := [note for note in _translate(layer, defaults) if trains or not note.startswith(TRAINING_SECTIONS)]:
        logger.warning("These RAEv2 settings are not honoured:%s", "".join(f"\n  {note}" for note in notes))
    return layer | {DEFAULTS: defaults}


def _translate(layer: Layer, defaults: Layer) -> Iterator[str]:
    """Change `layer` and `defaults` in place, and yield a note on each setting that is not honoured."""
    generates = "stage_2" in layer
    for name, translate_stage in (("stage_1", _translate_stage_1), ("stage_2", _translate_stage_2)):
        if _has_their_target(layer, name):
            if (target := layer[name]["target"]) not in TARGETS[name]:
                known = ", ".join(TARGETS[name])
                raise UserError(f"{name}.target '{target}' is not a model that dreamloom has. It has {known}.")
            yield from translate_stage(layer, defaults)
    for settings in section_of(layer, "guidance").values():  # In RAEv2, a scale up to 1 is off.
        scale = settings.get("scale") if isinstance(settings, dict) else None
        if isinstance(scale, int | float) and settings.get("unconditional_scale") in (None, 1):
            settings["scale"] = max(scale, 1.0)
    yield from _translate_dataset(section_of(layer, "dataset"), "dataset")
    eval_sets = section_of(section_of(layer, "eval"), "datasets")
    yield from _translate_eval_datasets(eval_sets, generates)
    if eval_sets:
        defaults["eval"] = {"num_samples": WHOLE_DATA_SET}
    if "dataset" in layer:  # RAEv2 trains on all of it.
        defaults["dataset"] = {"heldout": 0.0}
    if not generates and ("gan" in layer or "dataset" in layer):
        loss = section_of(section_of(layer, "gan"), "loss")
        yield from (note for weight, note in LOSS_NOTES.items() if loss.get(weight) != 0)
    if not generates and section_of(layer, "training").pop("grad_accum_steps", 1) != 1:
        yield "training.grad_accum_steps: ignored, as RAEv2's stage 1 does"
    for name in ("training", "gan"):
        yield from _translate_optimisation(section_of(layer, name), name)
    for name in LENIENT_SECTIONS:
        yield from _drop_unknown(section_of(layer, name), get_type_hints(Config)[name], name)


def _translate_stage_1(layer: Layer, defaults: Layer) -> Iterator[str]:
    section = layer["stage_1"]
    section["target"] = TARGETS["stage_1"][section["target"]]
    params = section["params"] = {"resolution": 256} | section_of(section, "params")
    eps = params.pop("eps", 1e-5)
    if section["target"] == "vae":  # Its latents do not depend on `eps`.
        return
    if eps != 1e-5:
        raise UserError("stage_1.params.eps would change the latents. Only 1e-5 is supported.")
    defaults["stage_1"] = {"target": "rae", "params": {"convention": "raev2"} | decoder_sizes("vit_mae-base")}
    if (folder := Path(os.environ.get("DINOV3_CKPT_DIR", DINOV3_FOLDER))).is_dir():
        defaults["stage_1"]["params"]["encoder_dir"] = str(folder.absolute())
    if params.setdefault("decoder_patch_size", 16) != 16:
        yield "stage_1.params.decoder_patch_size: changes the number of tokens, not the output's size"
    if str(params.get("encoder_name")).startswith("dinov2") and params["resolution"] not in range(256, 2**14, 256):
        yield "stage_1.params.resolution: DINOv2 gives a token for each 16 pixels, not 16 for each whole 256"


def _translate_stage_2(layer: Layer, defaults: Layer) -> Iterator[str]:
    """Move keys to where the schema has them. As in RAEv2, `params` take precedence over the other sections."""
    defaults |= copy.deepcopy(STAGE_2_DEFAULTS)
    target = layer["stage_2"].pop("target")  # `defaults` has ours, so that a stored run keeps its own.
    params = layer["stage_2"]["params"] = section_of(layer["stage_2"], "params")
    for name in ("conditioning", "repa", "misc"):
        if not isinstance(layer.setdefault(name, {}), dict):
            raise UserError(f"{name} must be a section, but is {layer[name]!r}.")
    conditioning, repa, internal = layer["conditioning"], layer["repa"], layer.pop("internal_guidance", {})
    if not isinstance(internal, dict) or internal.keys() - {"base_model_depth", "base_model_coeff"}:
        raise UserError(f"internal_guidance takes base_model_depth and base_model_coeff, but is {internal!r}.")
    params |= {name: value for name, value in internal.items() if value is not None and name not in params}
    if target.endswith("IG"):
        params.setdefault("base_model_depth", 8)
    if params.pop("use_cfg_conds", False):
        raise UserError("stage_2.params.use_cfg_conds makes the guidance scale an input, which dreamloom cannot do.")
    kind = section_of(layer, "dataset").get("condition_type")
    if kind and conditioning.get("type") == "label":
        conditioning["type"] = kind
    elif not kind:
        defaults["conditioning"]["type"] = "label"
    for theirs, section, ours in (
        ("num_classes", layer["misc"], "num_classes"),
        ("condition_type", conditioning, "type"),
        ("repa_layer_depth", repa, "repa_layer_depth"),
    ):
        if theirs in params:
            section[ours] = params.pop(theirs)
    for name in ("enable_repa", "z_dim", "context_dim"):  # These follow from `repa` and the text encoder.
        params.pop(name, None)
    conditioning.pop("context_dim", None)
    repa.pop("z_dim", None)
    arch, kind = section_of(conditioning, "arch"), conditioning.get("type", kind)
    arch.pop("num_cfg_omega_tokens", None)  # Only `use_cfg_conds` reads it.
    action_tokens = arch.pop("n_action_tokens", 4)
    if kind == "nwm":
        conditioning["arch"] = arch | {"num_c_tokens": action_tokens}
        layer["dataset"] = section_of(layer, "dataset") | {"condition_type": "nwm"}
    resolution = section_of(section_of(layer, "stage_1"), "params").get("resolution", 256)
    if repa.pop("target_encoder_resolution", resolution) != resolution and repa.get("use_repa"):
        yield "repa.target_encoder_resolution: the target encoder runs at the transformer's grid of tokens"
    if kind == "text" and Path(IMAGENET_NAMES).is_file() and _reads_imagenet(section_of(layer, "dataset")):
        defaults["conditioning"]["class_names"] = IMAGENET_NAMES
    if kind == "text" and "qwen" not in str(section_of(conditioning, "text_encoder").get("model_name", "qwen")).lower():
        yield "conditioning.text_encoder: the null text has no tokens, even if this tokenizer adds some to ''"


def _reads_imagenet(dataset: Layer) -> bool:
    mix = dataset.get("mix")
    sets = mix if isinstance(mix, list) else [dataset]
    return any(isinstance(each, dict) and each.get("target", "imagenet") == "imagenet" for each in sets)


def _translate_optimisation(section: Layer, key: str) -> Iterator[str]:
    schedule, optimizer = section_of(section, "scheduler"), section_of(section, "optimizer")
    for warmup, end in (("warmup_epochs", "decay_end_epoch"), ("warmup_steps", "decay_end_steps")):
        first, last = (schedule.get(name, getattr(SchedulerConfig, name)) for name in (warmup, end))
        if isinstance(first, int | float) and isinstance(last, int | float) and last < first:
            schedule[end] = first  # RAEv2 then has no decay phase.
    for name in ("lr", "adamw_lr") if isinstance(section.get("scheduler"), dict) else ():
        optimizer.pop(name, None)  # RAEv2's scheduler replaces both with `base_lr`.
    presets = get_args(get_type_hints(OptimizerConfig)["ns_coefficients_preset"])
    if optimizer.get("ns_coefficients_preset", presets[0]) not in presets:
        del optimizer["ns_coefficients_preset"]
        yield f"{key}.optimizer.ns_coefficients_preset: unknown, so Muon's updates use {presets[0]}"


def _drop_unknown(section: Layer, schema: Any, prefix: str) -> Iterator[str]:
    """Remove the keys that the schema's section lacks, at any depth, and yield a note for each."""
    hints = get_type_hints(schema)
    for name, value in list(section.items()):
        if name not in hints:
            yield from (f"{key}: ignored" for key, _ in flatten({f"{prefix}.{name}": section.pop(name)}))
        elif isinstance(value, dict) and get_origin(hints[name]) is not dict:
            for inner in filter(dataclasses.is_dataclass, (hints[name], *get_args(hints[name]))):
                yield from _drop_unknown(value, inner, f"{prefix}.{name}")


def _has_their_target(layer: Layer, name: str) -> bool:
    return str(section_of(layer, name).get("target")).startswith(("stage1.", "stage2."))


def _translate_dataset(dataset: Layer, key: str) -> Iterator[str]:
    """`target` names an RAEv2 reader. Except for `nwm`, the files show the format, and it only selects a subfolder."""
    target, params = dataset.pop("target", None) or key.partition("eval.datasets.")[2], section_of(dataset, "params")
    if "nwm" in (target, dataset.get("condition_type")):
        dataset |= {"target": "nwm", "condition_type": "nwm"}
        dataset |= {name: params.pop(name) for name in ("data_dir", "split") if name in params}
        if "metric_waypoint_spacing" in params:
            params["waypoint_spacing"] = params.pop("metric_waypoint_spacing")
    elif target and (folder := Path(str(dataset.get("data_dir")), str(target))).expanduser().is_dir():
        dataset["data_dir"] = str(folder)
    dataset.pop("name", None)
    if target in SHARD_TARGETS or dataset.get("mix"):  # RAEv2 ignores their `type`, and its stage 1 demands `hf`.
        dataset.pop("type", None)
    if dataset.get("splits") or dataset.get("mix") or target in TARGETS_WITHOUT_SPLIT:
        dataset.pop("split", None)  # RAEv2 does not read it there.
    elif str(target) in DEFAULT_SPLITS and key != "dataset":
        dataset.setdefault("split", DEFAULT_SPLITS[target])
    if isinstance(dataset.get("split"), list):
        dataset["splits"] = dataset.pop("split")
    if "subset" in dataset:
        dataset.setdefault("subsets", dataset.pop("subset"))
    dataset |= {name: [dataset[name]] for name in ("splits", "subsets") if isinstance(dataset.get(name), str)}
    yield from _drop_unknown(dataset, EvalDatasetConfig, key)
    for index, child in enumerate(dataset["mix"] if isinstance(dataset.get("mix"), list) else ()):
        yield from _translate_dataset(child, f"{key}.mix[{index}]") if isinstance(child, dict) else []


def _translate_eval_datasets(datasets: Layer, generates: bool) -> Iterator[str]:
    """Drop the metrics that dreamloom lacks, and the data sets that have no other."""
    for name, dataset in list(datasets.items()):
        if not isinstance(dataset, dict):
            continue
        key = f"eval.datasets.{name}"
        asked = dataset.get("metrics") or (["fid"] if generates else ["psnr", "ssim", "rfid"])
        asked = asked if isinstance(asked, list) else [asked]
        dataset["metrics"] = [metric for metric in asked if metric in METRICS]
        if missing := [str(metric) for metric in asked if metric not in METRICS]:
            yield f"{key}.metrics: not computed: {', '.join(missing)}"
        if not dataset["metrics"]:
            del datasets[name]
            continue
        references = dataset.get("reference_npz")
        if isinstance(references, list):
            dataset["reference_npz"] = references[0] if references else None
            yield from [f"{key}.reference_npz: only the first file is used"] * (len(references) > 1)
        if "fid" in asked and not dataset.get("reference_npz"):
            yield f"{key}.reference_npz: unset, so fid compares with this data set, not published statistics"
        yield from _translate_dataset(dataset, key)


def translate_params(config: Config) -> None:
    if config.stage_1.target == "rae" and (path := config.stage_1.params.pop("decoder_config_path", None)):
        config.stage_1.params.update(decoder_sizes(str(path)))
    params = config.stage_2.params
    if config.stage_2.target == "transformer" and params.pop("patch_size", 1) not in (1, [1, 1]):
        raise UserError("stage_2.params.patch_size must be 1: the transformer has one token for each latent token.")
    if config.stage_2.target in ("transformer", "ddt"):
        stated: Layer = {name: params.pop(name) for name in ("in_channels", "input_size") if name in params}
        if len(stated) == 2 and config.misc.latent_size is None:
            config.misc.latent_size = (stated["in_channels"], stated["input_size"], stated["input_size"])
        for name, size in zip(("in_channels", "input_size"), config.misc.latent_size or (), strict=False):
            if stated.get(name, size) != size:
                raise UserError(f"stage_2.params.{name} is {stated[name]}, but misc.latent_size says {size}.")


def decoder_sizes(name: str) -> dict[str, Any]:
    """Return the `params` for a `decoder_config_path`. A missing folder with a published name has those sizes."""
    path, key = Path(name).expanduser(), f"stage_1.params.decoder_config_path ({name})"
    if not path.exists() and path.name in PUBLISHED_DECODERS:
        return dict(zip(DECODER_KEYS.values(), PUBLISHED_DECODERS[path.name], strict=True))
    try:
        stated = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
        for fixed, value in FIXED_IN_DECODER.items():
            if stated.get(fixed, value) != value:
                raise UserError(f"{key} asks for another {fixed} than {value}, which would change the model.")
        return {ours: stated[theirs] for theirs, ours in DECODER_KEYS.items()}
    except (OSError, ValueError, KeyError, AttributeError):
        raise UserError(f"{key} must be a folder with a config.json that has {', '.join(DECODER_KEYS)}.") from None
