"""Training on an image data set: resolve the config, open the data, build the networks, and run the trainer."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dreamloom.config.layers import flatten
from dreamloom.config.resolve import ConfigLayers, pin_networks, pinned
from dreamloom.config.schema import LANGUAGE_SECTIONS, SECTIONS, Config, freeze
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.errors import UserError
from dreamloom.core.launch import launched_processes
from dreamloom.core.memory import require_memory
from dreamloom.core.seeds import set_seed
from dreamloom.datasets.images.sets import ImageSet
from dreamloom.datasets.images.splits import ImageSplits
from dreamloom.images.dataset_info import DatasetInfo, find_dataset_info
from dreamloom.images.evaluator import ImageEvaluator
from dreamloom.images.models import (
    ImageModels,
    build_models,
    build_repa_target,
    has_stage_1_weights,
    resolve_models,
    trains_decoder,
)
from dreamloom.images.run import ImageRun
from dreamloom.images.trainer import ImageTrainer
from dreamloom.models.rae.losses import Discriminator
from dreamloom.report.progress import Progress
from dreamloom.training.checkpoints import is_checkpoint, newest_state
from dreamloom.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

UNUSED_KEYS = (
    *(f"{section}.*" for section in ("env", "agent", "policy", "planner", *LANGUAGE_SECTIONS)),
    *(f"eval.{key}" for key in ("actor", "*episode*", "deterministic", "temperature", "heldout_steps", "*horizon")),
    *(f"eval.{key}" for key in ("windows", "goals", "split")),
    "dataset.params.*",
    "!dataset.params.*_column",
    *("dataset.target", "dataset.weight"),
)
TEXT_KEYS = ("conditioning.prompt_template", "conditioning.class_names")
NAVIGATION_KEYS = ("!dataset.target", *(f"!dataset.params.{key}" for key in ("context_*", "len_*", "waypoint_*")))
STAGE_2 = tuple(
    f"{section}.*" for section in ("stage_2", "transport", "sampler", "conditioning", "guidance", "repa", "distill")
)
FIXED = (  # on resuming
    *("conditioning.*", "!conditioning.cfg_dropout_prob", "misc.num_classes", "gan.arch.*"),
    *("repa.use_repa", "repa.repa_layer_depth", "repa.z_dim", "features.encoder_name", "features.blocks"),
)


def train_images(layers: ConfigLayers, folder: RunFolder, progress: Progress) -> ImageRun:
    # Given weights fix the decoder's layout, so the recipe's choice applies only without them.
    layers = layers.for_data(() if has_stage_1_weights(layers.peek("stage_1")) else ("new_decoder",))
    config, state = layers.resolve(), folder.state
    set_seed(config.training.global_seed)
    _pin_paths(config)
    parents = {} if state else _parent_states(config)
    datasets = ImageSplits(config.dataset, config.eval.datasets, state, list(parents.values()))
    images = _training_set(config, datasets)
    classes = parents["stage_2"]["dataset_info"]["classes"] if "stage_2" in parents else ()
    info = DatasetInfo(**state["dataset_info"]) if state else find_dataset_info(config, images, classes)
    _check_image_size(layers, config, info.size)
    resolve_models(config, info)
    freeze(config)
    unused = UNUSED_KEYS + STAGE_2 * (not config.stage_2.target) + TEXT_KEYS * (info.condition != "text")
    layers.refuse_unused(config, unused + NAVIGATION_KEYS * (info.condition == "nwm"))
    folder.check(config, FIXED)
    models = build_models(config, info)
    for name in models.named():
        micro_batch_size(update_config(config, SECTIONS[name]), launched_processes())
    _check_sizes(config, models)
    evaluator, discriminator = ImageEvaluator(folder.path, models, datasets), None
    repa_target = build_repa_target(config)
    _ = evaluator.features.encoder.model, repa_target and repa_target.encoder.model  # Load now, to fail early.
    if trains_decoder(config) and config.gan.loss.disc_weight:
        discriminator = Discriminator(evaluator.features.encoder, config.features.blocks, config.gan)
    if state:
        _check_resume(folder, state, images, discriminator)
    words = {"label": f" in {len(info.classes)} classes", "text": " with captions", "nwm": " after a move"}
    subject = f"{len(images):,} pictures{words.get(info.condition, '')} at {info.size[0]}×{info.size[1]}"
    workers = config.training.num_workers
    with folder.training(config, models.named(), subject) as loop, ThreadPoolExecutor(workers or 1) as pool:
        if loop.dist.is_main:
            images.log_inventory()
            if discriminator and config.gan.loss.disc_start >= (epochs := update_config(config, "stage_1").epochs):
                logger.warning("Stage 1 has %d epoch(s), so its GAN loss (gan.loss.disc_start) never starts.", epochs)
        trainer = ImageTrainer(
            models, images, evaluator, discriminator, repa_target, loop, progress, pool.map if workers else map
        )
        if state:
            logger.info("Resuming from step %d", state["step"])
            trainer.restore(state)
        trainer.run()
    return ImageRun(folder.path, config, evaluator)


def _parent_states(config: Config) -> dict[str, dict[str, Any]]:
    """Return, by section, what each image run that a `ckpt` names has recorded of its data."""
    states = {}
    for section in ("stage_1", "stage_2"):
        path = Path(ckpt).expanduser() if (ckpt := getattr(config, section).ckpt) else None
        state = (path and (path.is_dir() or is_checkpoint(path)) and newest_state(path)) or {}
        if state.get("dataset_digests"):
            states[section] = {key: state.get(key) for key in ("dataset_info", "dataset_digests", "image_ids")}
    return states


def _check_image_size(layers: ConfigLayers, config: Config, size: tuple[int, int]) -> None:
    """Refuse a stated `training.image_size` that a `resolution` from elsewhere would replace."""
    stated = dict(flatten(layers.overrides))
    stated = stated if "training.image_size" in stated else dict(flatten(layers.asked))
    if "training.image_size" in stated and config.training.image_size != max(size):
        if "stage_1.params.resolution" not in stated:
            raise UserError(
                f"training.image_size is {config.training.image_size}, but stage_1.params.resolution is {list(size)} "
                "in the file, the run or its stage_1.ckpt. Drop training.image_size, or set that key."
            )
        logger.warning("stage_1.params.resolution is %s, and replaces training.image_size.", list(size))


def _check_resume(
    folder: RunFolder, state: dict[str, Any], images: ImageSet, discriminator: Discriminator | None
) -> None:
    if (before := state["dataset_digests"]) != images.listing:
        raise UserError(
            f"The samples or their order differ from those that the run in {folder.path} began with: it had "
            f"{sum(part[1] for part in before):,} to train on, and there are {len(images):,}. "
            "Train into a new --out, where stage_1.ckpt and stage_2.ckpt can carry its weights over."
        )
    if ("discriminator" in state) != (discriminator is not None):
        raise UserError(
            f"The run in {folder.path} cannot change gan.loss.disc_weight from or to 0. Move its start instead."
        )


def _training_set(config: Config, datasets: ImageSplits) -> ImageSet:
    """Return the training set. A pretrained stage 1 without one is only evaluated, on the set that is returned."""
    if datasets.training:
        return datasets.training
    if not config.stage_2.target and has_stage_1_weights(config) and not config.dataset.data_dir:
        logger.info("dataset.data_dir is not set, so stage 1 is evaluated and not trained.")
        return next(iter(datasets.eval_sets.values()))[0]
    return ImageSet.open(config.dataset, "dataset", datasets.skipped)


def _check_sizes(config: Config, models: ImageModels) -> None:
    tokens, channels = models.autoencoder.latent_shape
    if models.student is not None and (steps := config.distill.steps):
        if steps > config.sampler.num_steps:
            raise UserError(
                f"distill.steps ({steps}) exceeds the {config.sampler.num_steps} of sampler.num_steps, which the "
                "student imitates. Lower it."
            )
        block = {"distill.trajectories": config.distill.trajectories}
        require_memory(4 * tokens * channels * (steps + 1) * config.distill.trajectories, "Distillation", block)


def _pin_paths(config: Config) -> None:
    datasets = [config.dataset, *config.eval.datasets.values()]
    for dataset in datasets:
        dataset.data_dir = pinned(dataset.data_dir)
        datasets += dataset.mix or ()
    for dataset in config.eval.datasets.values():
        dataset.reference_npz = pinned(dataset.reference_npz)
    pin_networks(config)
