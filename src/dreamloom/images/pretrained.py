"""A config file whose models all have weights, opened as a run without training."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from dreamloom.config.schema import Config
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import seeded
from dreamloom.images.building import build_models, has_stage_1_weights, resolve_models
from dreamloom.images.dataset_info import info_without_data
from dreamloom.images.models import ImageModels
from dreamloom.images.run import ImageRun
from dreamloom.training.building import load_initial_weights


class PretrainedRun(ImageRun):
    """Takes the weights from the files that its config names. Sampling from labels or texts needs no data set."""

    def __init__(self, path: Path, config: Config) -> None:
        missing = [] if has_stage_1_weights(config) else ["stage_1.params.pretrained_decoder_path"]
        missing += ["stage_2.ckpt"] if config.recipe != "rae" and not config.stage_2.ckpt else []
        if missing:
            raise UserError(
                f"{path} is a config without weights to run. Set {' and '.join(missing)}, or train it and give the "
                "folder that 'dreamloom train' wrote."
            )
        config.eval.eval_model = False  # The files hold one set of weights.
        self._info = info_without_data(config)
        resolve_models(config, self._info)
        super().__init__(path, config)

    def read_checkpoint(self) -> dict[str, Any]:
        models = self._pretrained
        weights = {name: {"ema": module.state_dict(), "updates": 0} for name, module in models.named().items()}
        empty = {"step": 0, "seconds": 0.0, "skipped": {"reasons": []}, "dataset_digests": None}
        return weights | empty | {"dataset_info": dataclasses.asdict(models.info)}

    @functools.cached_property
    def _pretrained(self) -> ImageModels:
        with seeded(0):
            models = build_models(self.config, self._info)
        load_initial_weights(self.config, models.named(), load_encoder=False)
        if not models.autoencoder.calibrated:
            raise UserError(
                f"{self.path} has no statistics of the latents. Set stage_1.params.normalization_stat_path."
            )
        for module in models.named().values():
            module.to(choose_device(self.config.training.device)).eval().requires_grad_(False)
        return models

    def _load_models(self, state: dict[str, Any], weights: str) -> ImageModels:
        return self._pretrained
