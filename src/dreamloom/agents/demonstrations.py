"""Demonstrations in an online run: they begin its episode store."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from dreamloom.agents.offline import as_store, open_dataset
from dreamloom.config.resolve import origin_of
from dreamloom.config.schema import Config, TrainingConfig
from dreamloom.core.errors import UserError
from dreamloom.core.files import PARTIAL_PREFIX
from dreamloom.core.spec import Spec
from dreamloom.data.store import DEMONSTRATION, EpisodeStore, observation_name
from dreamloom.envs import layout
from dreamloom.envs.actions import action_misfit
from dreamloom.envs.observations import ObservationReader, in_parts
from dreamloom.envs.spaces import Spaces
from dreamloom.report.progress import Progress

logger = logging.getLogger(__name__)


class Demonstrations:
    """`dataset.demonstrations`, checked against the environment's `spec`. Nothing is written before `store`."""

    def __init__(self, config: Config, spec: Spec, progress: Progress, quiet: bool) -> None:
        self.config, self.spec, self.progress = config, spec, progress
        path = config.dataset.demonstrations
        size = max((side for key in spec.cameras for side in spec.observations[key].shape[:2]), default=16)
        dataset = dataclasses.replace(config.dataset, data_dir=path)
        self.source = open_dataset(Config(dataset=dataset, training=TrainingConfig(image_size=size)), progress, quiet)
        self._theirs, self._own = Spaces.from_spec(self.source.spec), Spaces.from_spec(spec)
        self._reader = ObservationReader(self._own)
        try:
            self._check()
        except UserError as error:
            raise UserError(f"The demonstrations in {path} do not fit the environment. {error}") from None

    def store(self, run: Path) -> None:
        """Create the run's episode store with the demonstrations in it. It appears only when it is complete."""
        imported, partial = run / f"{PARTIAL_PREFIX}import", run / f"{PARTIAL_PREFIX}episodes"
        shutil.rmtree(partial, ignore_errors=True)
        source = as_store(self.source, imported, self.progress)
        store = EpisodeStore.create(partial, self.spec, origin_of(self.config))
        for number in filter(source.length, range(len(source))):
            episode = None
            for arrays, end in source.pieces(number):
                arrays = self._converted(arrays)
                arrays["action"][0] *= episode is not None
                episode = store.append(arrays, episode, end, DEMONSTRATION)
        store.sync()
        logger.info("Starting from %d demonstration(s) with %s steps", len(store), f"{store.transitions:,}")
        partial.rename(run / "episodes")
        shutil.rmtree(imported, ignore_errors=True)

    def _check(self) -> None:
        source, theirs = self.source, self._theirs
        whole = {key: field.shape for key, field in source.spec.observations.items()}
        for number, episode in enumerate(source.summaries):
            name, known = episode.metadata.get("name", f"Episode {number}"), episode.metadata.get("actions")
            if not episode.metadata.get("rewarded", True):
                raise UserError(f"{name} has no rewards. Add the environment's, or use the recipe 'clone'.")
            if episode.shapes != whole or (known is not None and np.diff(known).sum() < sum(theirs.spec.action.shape)):
                raise UserError(f"{name} lacks some of the cameras, states or actions that other episodes have.")
        if cause := action_misfit(theirs.action, self._own.action):
            raise UserError(f"In them, {cause}.")
        recorded = source.origin.get("env", {}) if isinstance(source, EpisodeStore) else {}
        if (repeat := recorded.get("action_repeat")) not in (None, self.config.env.action_repeat):
            raise UserError(f"They were recorded with env.action_repeat={repeat}. Set that.")
        self._read({key: np.zeros((1, *field.shape)) for key, field in source.spec.observations.items()})
        if isinstance(theirs.action_space, Box) and isinstance(space := self._own.action_space, Box):
            ends = [each.reshape(space.shape) for each in (theirs.action.low, theirs.action.high)]
            if (ends[0] < space.low - 1e-4).any() or (ends[1] > space.high + 1e-4).any():
                logger.warning("The demonstrations' actions reach beyond %s, and are clipped to it.", space)

    def _read(self, fields: dict[str, np.ndarray]) -> Any:
        return self._reader(in_parts(self._theirs.decode(fields), self._theirs.spec), 1)

    def _converted(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        theirs, own = self._theirs, self._own
        if not theirs.spec.difference(own.spec):
            return arrays
        batch = self._read({key: arrays[observation_name(key)] for key in theirs.spec.observations})
        fields = {observation_name(key): values for key, values in own.encode(batch, check_bounds=False).items()}
        actions = theirs.decode_action(arrays["action"])
        batch = layout.stack(theirs.action_space, actions) if actions.dtype == object else actions
        return fields | {"action": own.encode_actions(batch, actions.shape[:1]), "reward": arrays["reward"]}
