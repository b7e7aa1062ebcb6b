"""Saving play in the real environment to an episode store."""

import os
import weakref
from pathlib import Path

import torch

from dreamloom.agents.context import RunContext
from dreamloom.config.resolve import origin_of
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import EnvStep
from dreamloom.data.recorder import Recorder
from dreamloom.data.store import EpisodeStore, is_store
from dreamloom.studio.real_env import RealStep
from dreamloom.training.folders import STORE, check_output, writing

OPTION = "--demonstrations"


class Demonstrations:
    """The store that all players save to. Nothing is written before the first save.

    `folder` defaults to one in the run. It is None if the run is read-only, or is an export, which gets shared.
    """

    def __init__(self, ctx: RunContext, folder: Path | None) -> None:
        self.spec, self.origin = ctx.spec, origin_of(ctx.config)
        self.folder = folder.expanduser() if folder else None
        if self.folder:
            check_output(self.folder, STORE, OPTION)
            if is_store(self.folder):
                EpisodeStore(self.folder).require_appendable(self.spec, self.origin)
        elif not ctx.exported and _writable(ctx.path / "demonstrations"):
            self.folder = ctx.path / "demonstrations"
        self._saved: weakref.WeakSet[RealStep] = weakref.WeakSet()
        self._recorders: weakref.WeakKeyDictionary[RealStep, Recorder] = weakref.WeakKeyDictionary()  # by last step

    def save(self, steps: list[RealStep]) -> EpisodeStore:
        """Store consecutive steps as an episode. If an earlier save ended among them, continue its episode."""
        if self.folder is None:
            raise UserError(f"This run's folder takes no demonstrations. Start 'dreamloom play' with {OPTION} DIR.")
        if len(steps) < 2:
            raise UserError("There is nothing to save yet. Take some steps beside the real environment first.")
        if not is_store(self.folder):  # The user may have moved the earlier saves away.
            self._saved.clear()
            self._recorders.clear()
        if steps[-1] in self._saved:
            raise UserError(f"These steps are already saved in {self.folder}.")
        with writing(self.folder, STORE, OPTION):
            store = EpisodeStore.create(self.folder, self.spec, self.origin)
            first = max((index for index, step in enumerate(steps) if step in self._recorders), default=0)
            recorder = self._recorders.pop(steps[first], None)
            if recorder is None:
                recorder = Recorder(store, 1)
                recorder.begin(steps[0].observation(self.spec))
            recorder.store = store
            for step in steps[first + 1 :]:
                recorder.add(torch.tensor([step.action], dtype=self.spec.action.dtype), self._as_batch(step))
            recorder.flush()
            store.sync()
        self._saved.update(steps)
        self._recorders[steps[-1]] = recorder
        return store

    def _as_batch(self, step: RealStep) -> EnvStep:
        return EnvStep(
            step.observation(self.spec),
            reward=torch.tensor([step.reward]),
            terminated=torch.tensor([step.terminated]),
            truncated=torch.tensor([step.truncated]),
            first=torch.tensor([False]),
            valid=torch.tensor([True]),
            life_lost=torch.tensor([step.life_lost]),
        )


def _writable(folder: Path) -> bool:
    """Whether the folder, or else its nearest existing parent, is a folder that this process may write in."""
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.access(each, os.F_OK))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
