"""The folder that `train` writes: what it holds already, and the start of training in it."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from dreamloom.config.checks import check_resumable
from dreamloom.config.layers import to_yaml
from dreamloom.config.schema import Config
from dreamloom.core.devices import Distributed, choose_device, tf32
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.training.checkpoints import Checkpoints, load_initial_weights
from dreamloom.training.folders import check_eval_dir
from dreamloom.training.logs import Callback, MetricsLog
from dreamloom.training.loop import Loop, Stopped, init_distributed
from dreamloom.training.migrations import with_newer_params
from dreamloom.training.tracking import Tracker, import_wandb, tracking
from dreamloom.training.trust import mark_trusted

logger = logging.getLogger(__name__)


class RunFolder(ExitStack):
    """A new or a resumed run. Nothing is written before `training`, so a refused config leaves the folder as it was.

    Weights & Biases stays open until the block ends, so that it also gets the final scores.
    """

    def __init__(self, path: Path, stored: Config | None, callback: Callback | None = None) -> None:
        super().__init__()
        self.path, self.stored, self.dist = path, stored, Distributed()
        self._callback = callback
        self.tracker: Tracker | None = None
        self._checkpoints = Checkpoints(path / "checkpoints")
        self._changes: dict[str, tuple[object, object]] = {}

    @functools.cached_property
    def state(self) -> dict[str, Any] | None:
        """The newest intact checkpoint."""
        return self._checkpoints.newest()

    def check(self, config: Config, fixed: Sequence[str]) -> None:
        """Refuse a config that cannot train here. `fixed` are the product's keys that resuming cannot change."""
        if self.stored:
            self._changes = check_resumable(with_newer_params(self.stored, config), config, self.path, fixed)
        if config.eval.checkpoint:
            raise UserError("eval.checkpoint chooses the weights that a trained run opens with. Drop it to train.")
        check_eval_dir(config.eval.eval_dir, self.path)
        if config.wandb.enabled:
            import_wandb()

    @contextmanager
    def training(self, config: Config, modules: Mapping[str, nn.Module], subject: str) -> Iterator[Loop]:
        """Load a new run's initial weights, store the config, and yield the loop. `subject` is what it trains on."""
        state = self.state
        if state is None:
            load_initial_weights(config, modules)
        self.dist = dist = init_distributed(config.training)
        if dist.is_main:
            mark_trusted(config)
            self._checkpoints.folder.mkdir(exist_ok=True)
            write_text(self.path / "config.yaml", to_yaml(config))
            processes = f" in {dist.size} processes" if dist.size > 1 else ""
            device = choose_device(config.training.device).type
            logger.info("Training on %s, with device %s%s, into %s", subject, device, processes, self.path)
            for key, (old, new) in self._changes.items():
                logger.info("%s changes from %s to %s", key, old, new)
        dist.wait()
        if config.wandb.enabled and dist.is_main:
            self.tracker = self.enter_context(tracking(config, self.path))
        log = MetricsLog(self.path, dist.is_main, self.tracker.write if self.tracker else None, self._callback)
        if state is None:
            log.start_over()
        loop = Loop(config.training, log, self._checkpoints)
        with tf32(loop.device):
            try:
                yield loop
            except Stopped:
                logger.info("The callback returned True, so training stops here. The same call resumes it.")
