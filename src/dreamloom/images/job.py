"""Setting up training on an image data set: the data, the models, the feature networks and the discriminator."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from dreamloom.config.layers import merge
from dreamloom.config.schema import SECTIONS, Config, DatasetConfig, freeze
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.distributed import launched_processes
from dreamloom.core.errors import UserError
from dreamloom.core.memory import require_memory
from dreamloom.datasets.images.sets import ImageSet
from dreamloom.images.building import build_models, build_repa_target, has_stage_1_weights, resolve_models
from dreamloom.images.dataset_info import find_dataset_info
from dreamloom.images.evaluator import Datasets, ImageEvaluator
from dreamloom.images.models import ImageModels
from dreamloom.images.run import ImageRun
from dreamloom.images.trainer import ImageTrainer, trains_decoder
from dreamloom.models.rae.losses import Discriminator
from dreamloom.nn.pretrained.features import Features
from dreamloom.report.progress import Progress
from dreamloom.training.building import pin_networks, pinned
from dreamloom.training.job import Request
from dreamloom.training.loop import Loop

logger = logging.getLogger(__name__)

UNUSED_KEYS = (
    *(f"{section}.*" for section in ("env", "agent", "policy", "planner")),
    *(f"eval.{key}" for key in ("actor", "*episode*", "deterministic", "temperature", "heldout_steps", "*horizon")),
    *(f"eval.{key}" for key in ("windows", "goals", "split")),
    "dataset.params.*",
    "!dataset.params.*_column",
    "dataset.target",
)
NAVIGATION_KEYS = ("!dataset.target", *(f"!dataset.params.{key}" for key in ("context_*", "len_*", "waypoint_*")))
STAGE_2 = tuple(f"{section}.*" for section in ("stage_2", "transport", "sampler", "conditioning", "guidance", "repa"))


class ImageJob:
    fixed: tuple[str, ...] = (
        "conditioning.*",
        "!conditioning.cfg_dropout_prob",
        "repa.use_repa",
        "repa.repa_layer_depth",
        "repa.z_dim",
        "misc.num_classes",
        "gan.arch.*",
        "features.encoder_name",
        "features.blocks",
    )

    def __init__(self, request: Request) -> None:
        # Given weights fix the decoder's layout, so the recipe's choice applies only without them.
        self.config = config = request.resolve(() if has_stage_1_weights(request.resolve()) else ("new_decoder",))
        self.path, self.unused_keys = request.path, UNUSED_KEYS + STAGE_2 * (config.recipe == "rae")
        _pin_paths(config)
        self.datasets = Datasets(config)
        self.images = _training_set(config, self.datasets)
        info = find_dataset_info(config, self.images, (request.state or {}).get("dataset_info"))
        requested = merge(request.file, request.overrides).get("training", {}).get("image_size")
        if requested and config.training.image_size != max(info.size):
            logger.warning("stage_1.params.resolution is %s, and replaces training.image_size.", list(info.size))
        if info.condition == "nwm":
            self.unused_keys += NAVIGATION_KEYS
        resolve_models(config, info)
        freeze(config)
        self.models = build_models(config, info)
        self.modules = self.models.named()
        for name in self.modules:
            micro_batch_size(update_config(config, SECTIONS[name]), launched_processes())
        _check_sizes(config, self.models)
        features = Features(config, self.models.autoencoder.encoder)
        _ = features.encoder.fingerprint  # Load the encoder now, to fail early.
        self.repa_target = build_repa_target(config)
        _ = self.repa_target and self.repa_target.encoder.fingerprint
        self.evaluator = ImageEvaluator(self.path, self.models, self.datasets, features)
        self.discriminator = None
        if trains_decoder(self.models) and config.gan.loss.disc_weight:
            self.discriminator = Discriminator(features.encoder, config.features.blocks, config.gan)
        words = {"label": f" in {len(info.classes)} classes", "text": " with captions", "nwm": " after a move"}
        condition = words.get(info.condition, "")
        self.description = f"{len(self.images):,} pictures{condition} at {info.size[0]}×{info.size[1]}"

    def check_resume(self, state: dict[str, Any], changes: dict[str, Any]) -> None:
        if (before := state["dataset_digests"]) != self.images.listing:
            raise UserError(
                f"The samples or their order differ from those that the run in {self.path} began with: it had "
                f"{sum(part[1] for part in before):,} to train on, and there are {len(self.images):,}. "
                "Train into a new --out, where stage_1.ckpt and stage_2.ckpt can carry its weights over."
            )
        if ("discriminator" in state) != (self.discriminator is not None):
            raise UserError(
                f"The run in {self.path} cannot change gan.loss.disc_weight from or to 0. Move its start instead."
            )

    def train(self, loop: Loop, state: dict[str, Any] | None, progress: Progress) -> None:
        loss, epochs = self.config.gan.loss, update_config(self.config, "stage_1").epochs
        if loop.dist.is_main:
            self.images.announce()
        if self.discriminator and loss.disc_start >= epochs and loop.dist.is_main:
            logger.warning("Stage 1 has %d epoch(s), so its GAN loss (gan.loss.disc_start) never starts.", epochs)
        with ExitStack() as stack:
            count = self.config.training.num_workers
            pool = stack.enter_context(ThreadPoolExecutor(count)) if count else None
            trainer = ImageTrainer(
                self.models, self.images, self.evaluator, self.discriminator, self.repa_target, loop, progress, pool
            )
            if state:
                logger.info("Resuming from step %d", state["step"])
                trainer.restore(state)
            trainer.run()

    def open(self) -> ImageRun:
        return ImageRun(self.path, self.config, self.evaluator)


def _training_set(config: Config, datasets: Datasets) -> ImageSet:
    """Return the training set. A pretrained stage 1 without one is only evaluated, on the set that is returned."""
    if datasets.training:
        return datasets.training
    if config.recipe == "rae" and has_stage_1_weights(config) and not config.dataset.data_dir:
        logger.info("dataset.data_dir is not set, so stage 1 is evaluated and not trained.")
        return next(iter(datasets.eval_sets.values()))[0]
    return ImageSet.open(config.dataset, "dataset", datasets.problems)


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
    def pin_set(dataset: DatasetConfig) -> None:
        dataset.data_dir = pinned(dataset.data_dir)
        for child in dataset.mix or ():
            pin_set(child)

    pin_set(config.dataset)
    for dataset in config.eval.datasets.values():
        pin_set(dataset)
        dataset.reference_npz = pinned(dataset.reference_npz)
    pin_networks(config)
