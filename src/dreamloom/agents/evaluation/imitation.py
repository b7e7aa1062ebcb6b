"""The error of a cloned policy's actions on recordings, beside that of two trivial policies."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.context import RunContext
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import TEXT, Start
from dreamloom.data.replay import ReplayBuffer, spread
from dreamloom.nn.blocks import masked_mean
from dreamloom.training.run import Scores

BATCH = 128


def recorded_input(agent: Agent, replay: ReplayBuffer, rows: np.ndarray) -> Start:
    """Return the recent frames from which a policy that generates chunks acts at stored rows."""
    policy, model = agent.policy, agent.world_model
    if policy.reads_latents:
        return model.history(model.start(replay.batch_at(rows, model.info.context)))
    batch = replay.batch_at(rows, policy.frames)
    frames = batch.observations or replay.observations(replay.rows(rows, policy.frames)[0])
    text = {TEXT: batch.scene["text"][:, None].expand(-1, policy.frames, -1)} if policy.text_width else {}
    return Start(frames | text, batch.mask)


@dataclass
class ImitationBenchmark:
    """Scores the actions that the policy would execute from `count` stored steps of each split.

    An error is a mean squared difference, divided by that of the mean action on the training episodes. Discrete actions
    are compared as one-hot codes, and their mean is the commonest. Each episode has the same weight.
    """

    ctx: RunContext
    agent: Agent
    count: int = 2048
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    @functools.cached_property
    def _splits(self) -> dict[str, ReplayBuffer]:
        folders = {"training": "episodes"} | ({"heldout": "heldout"} if (self.ctx.path / "heldout").exists() else {})
        return {name: self.ctx.stored_replay(self.agent, folder) for name, folder in folders.items()}

    @torch.no_grad()
    def run(self) -> Scores:
        scores: Scores = {}
        for name, replay in self._splits.items():
            fields = np.array([replay.known_actions(number) for number in range(len(replay.store))])
            acted = replay.transition_rows[fields[replay.episodes[replay.transition_rows]].any(1)]
            if not len(acted):
                break
            starts = replay.previous_row[spread(acted, self.count)]
            rows, taken = replay.chunks_from(starts, self.agent.policy.executed)
            known = to_device(torch.from_numpy(taken[..., None] & fields[replay.episodes[starts], None]), replay.device)
            truth = replay.actions_between(rows)
            if name == "training":
                mean = self._chosen(masked_mean(truth[:, 0], known[:, 0], 0))
                unit = masked_mean((truth - mean).square(), known).item() or 1.0
            begun = to_device(torch.from_numpy(replay.episode_step[starts] > 0), replay.device)
            guesses = {"": self._actions(replay, starts)}
            if name == list(self._splits)[-1]:  # At an episode's start, the baseline is given the first action.
                last = replay.actions_between(rows[:, [0, 0]]).where(begun[:, None, None], truth[:, :1])
                guesses |= {"_mean_action": mean, "_last_action": last}
            episodes = np.unique(replay.episodes[starts], return_inverse=True)[1]
            for suffix, guess in guesses.items():
                errors = masked_mean((truth - guess).square().flatten(1), known.flatten(1), 1).numpy(force=True) / unit
                errors = np.bincount(episodes, errors) / np.bincount(episodes)
                scores[f"{name}_action_error{suffix}"] = float(errors.mean())
                scores[f"{name}_action_errors{suffix}"] = errors.tolist()
        return scores

    def _actions(self, replay: ReplayBuffer, starts: np.ndarray) -> Tensor:
        policy, parts = self.agent.policy, np.array_split(starts, -(-len(starts) // replay.spec.fitting(BATCH)))
        chunks = [policy.generate(policy.features(recorded_input(self.agent, replay, each)), False) for each in parts]
        return self._chosen(torch.cat(chunks)[:, : policy.executed])

    def _chosen(self, features: Tensor) -> Tensor:
        action = self.ctx.spec.action
        return action.features(action.argmax(features)) if action.classes else features
