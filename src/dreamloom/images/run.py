"""A trained run of the recipe `rae` or `generate`."""

import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dreamloom.config.schema import Config
from dreamloom.config.typed import check_counts
from dreamloom.core.devices import Distributed, choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.core.memory import require_memory
from dreamloom.core.seeds import seeded
from dreamloom.datasets.images.sets import ImageSample
from dreamloom.datasets.images.splits import ImageSplits
from dreamloom.images.dataset_info import DatasetInfo, info_without_data
from dreamloom.images.evaluator import ImageEvaluator
from dreamloom.images.models import ImageModels, build_models, has_stage_1_weights, resolve_models
from dreamloom.report.charts import loss_charts, read_metrics
from dreamloom.report.pictures import check_destination, write_pictures
from dreamloom.report.plots import draw_charts
from dreamloom.training.checkpoints import load_initial_weights
from dreamloom.training.run import StoredRun

logger = logging.getLogger(__name__)


class ImageRun(StoredRun):
    """`path` is a run, an export, or a config file that names weights for every model."""

    SETTABLE = (
        *StoredRun.SETTABLE,
        *("distill.steps", "stage_1.params.encoder_dir"),
        *("guidance.*", "dataset.*", "features.*", "conditioning.text_encoder.model_name", "stage_1.params.vae_type"),
    )

    def __init__(self, path: Path, config: Config, evaluator: ImageEvaluator | None = None) -> None:
        super().__init__(path, config)
        state, self._evaluator = self.read_checkpoint(), evaluator
        self._progress = {"step": state["step"], "train_seconds": state["seconds"]}
        self._skipped = dict(state["skipped"]["reasons"])
        self._split = state["dataset_digests"] and {key: state.get(key) for key in ("dataset_digests", "image_ids")}
        self._generates = bool(config.stage_2.ckpt or state.get("generator", {}).get("updates"))
        kinds = {"ema": "ema", "raw": "model"} if self.config.eval.eval_model else {"ema": "ema"}
        self._models = {name: self._load_models(state, weights) for name, weights in kinds.items()}
        self.autoencoder, self.world_model = self._models["ema"].autoencoder, self._models["ema"].generator

    def read_checkpoint(self) -> dict[str, Any]:
        return _pretrained_state(self.path, self.config) if self.path.is_file() else super().read_checkpoint()

    def evaluate(self) -> dict[str, Any]:
        return self._evaluate(Distributed(), write=bool(self.config.eval.eval_dir))[0]

    def sample(
        self, count: int = 1, *, label: int | str | None = None, text: str | None = None, seed: int = 0
    ) -> np.ndarray:
        models = self.sampling_models()
        info, batch = models.info, self.config.eval.batch_size
        check_counts(count=count)
        require_memory(6 * count * math.prod(info.size), "Sampling", {"count": count})  # in batches, and joined
        for kind, value in (("label", label), ("text", text)):
            if value is not None and info.condition != kind:
                takes = {"none": "no condition", "nwm": "frames and a move"}.get(info.condition, f"a {info.condition}")
                raise UserError(f"The run in {self.path} takes {takes}, and was given a {kind}.")
        labels = [None if label is None else str(label)] * count
        if label is None and info.classes:  # Use random classes, since guidance needs one.
            labels = [str(each) for each in np.random.default_rng(abs(seed)).choice(info.classes, count)]
        samples = [ImageSample(None, each, text and " ".join(text.split())) for each in labels]
        if info.condition == "nwm":
            samples = self._open_evaluator().contexts(count)
        batches = (range(start, min(start + batch, count)) for start in range(0, count, batch))
        images = [models.generate([samples[n] for n in numbers], numbers, seed).cpu() for numbers in batches]
        return torch.cat(images).numpy()

    def sampling_models(self) -> ImageModels:
        if self.world_model is None:
            self._lacks("generator to sample from")
        if not self._generates:
            raise UserError(f"The run in {self.path} has not begun to train its generator. Resume it first.")
        return self._models["ema"]

    def write_samples(self, out: Path | None, count: int, **options: Any) -> list[Path]:
        out = self._needs_out(out)
        check_destination(out)
        return write_pictures(out, self.sample(count, **options))

    def conclude(self, dist: Distributed) -> tuple[dict[str, Any], list[Path]]:
        scores, files = self._evaluate(dist, write=dist.is_main)
        if dist.is_main:
            kinds = ("samples", "reconstructions") if self.world_model else ("reconstructions",)
            grids = [self._open_evaluator().draw(kind, self._models["ema"]) for kind in kinds]
            curve = draw_charts(self.path / "media" / "learning_curve.png", loss_charts(read_metrics(self.path)))
            files = [*grids, curve, *files]
        dist.wait()
        return scores, files

    def _evaluate(self, dist: Distributed, write: bool) -> tuple[dict[str, Any], list[Path]]:
        """Evaluate every data set. The first one's scores are also at the top level."""
        evaluator = self._open_evaluator()
        by_weights = {name: evaluator.evaluate(each, dist, self._generates) for name, each in self._models.items()}
        results = {name: next(iter(sets.values())) | {"datasets": sets} for name, sets in by_weights.items()}
        for reasons in dist.gather(evaluator.datasets.skipped.reasons):
            self._skipped |= reasons
        scores = results["ema"] | self._progress | {"skipped": len(self._skipped)}
        scores["condition"] = self._models["ema"].info.condition
        if examples := self._models["ema"].info.examples:
            scores["examples"] = examples
        if "raw" in results:
            scores["without_ema"] = results["raw"]
        if not write:
            return scores, []
        files = [evaluator.write_table(name, self._progress["step"], sets) for name, sets in by_weights.items()]
        files.append(self._write_scores(scores))
        if self._skipped:
            files.append(files[-1].with_name("skipped.json"))
            write_text(files[-1], json.dumps(self._skipped, indent=2, sort_keys=True) + "\n")
        return scores, files

    def _open_evaluator(self) -> ImageEvaluator:
        if self._evaluator:
            return self._evaluator
        data = self.config.dataset.data_dir
        if self.is_export and not (self.config.eval.datasets or (data and Path(data).expanduser().exists())):
            raise UserError(f"{self.path} is an export, which has no pictures to score. Set dataset.data_dir.")
        datasets = ImageSplits(self.config.dataset, self.config.eval.datasets, self._split)
        self._evaluator = ImageEvaluator(self.path, self._models["ema"], datasets)
        return self._evaluator

    def _load_models(self, state: dict[str, Any], weights: str) -> ImageModels:
        with seeded(0):  # Keep weight initialisation from advancing the caller's random state.
            models = build_models(self.config, DatasetInfo(**state["dataset_info"]))
        if not state.get("student", {}).get("updates"):
            models = dataclasses.replace(models, student=None)
        self._restore(models.named(), state, weights, choose_device(self.config.training.device))
        steps = self.config.distill.steps
        if steps and models.generator and not (models.student and models.student.imitates(self.config)):
            message = "%s has no student for distill.steps=%d with this sampler and guidance, so the generator samples."
            logger.warning(message, self.path, steps)
        return models


def _pretrained_state(path: Path, config: Config) -> dict[str, Any]:
    """Complete the config of the file at `path`, and return a checkpoint with the weights that it names."""
    missing = [] if has_stage_1_weights(config) else ["stage_1.params.pretrained_decoder_path"]
    missing += ["stage_2.ckpt"] if config.stage_2.target and not config.stage_2.ckpt else []
    if missing:
        raise UserError(
            f"{path} is a config without weights to run. Set {' and '.join(missing)}, or train it and give the "
            "folder that 'dreamloom train' wrote."
        )
    config.eval.eval_model = False  # The files hold one set of weights.
    resolve_models(config, info := info_without_data(config))
    with seeded(0):
        models = build_models(config, info)
    load_initial_weights(config, models.named(), load_encoder=False)
    if not models.autoencoder.calibrated:
        raise UserError(f"{path} has no statistics of the latents. Set stage_1.params.normalization_stat_path.")
    weights = {name: {"ema": module.state_dict(), "updates": 0} for name, module in models.named().items()}
    empty = {"step": 0, "seconds": 0.0, "skipped": {"reasons": []}, "dataset_digests": None}
    return weights | empty | {"dataset_info": dataclasses.asdict(models.info)}
