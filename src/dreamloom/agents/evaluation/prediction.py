"""The static benchmarks on held-out episodes: reconstruction, multi-step prediction, and planning toward frames."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.imagined_env import open_loop
from dreamloom.agents.simulator import Simulator
from dreamloom.core.interfaces import Observation, real_key, without_padding
from dreamloom.data.navigation import NavigationReplayBuffer
from dreamloom.data.poses import displacement, moved
from dreamloom.data.replay import ReplayBuffer, spread
from dreamloom.nn.blocks import masked_mean
from dreamloom.nn.image_metrics import psnr
from dreamloom.training.run import Scores

BATCH = 16
COMPARED_VALUES = 2**21  # at a time, since a comparison makes several float32 copies of them
BLOCKS = 8
MOVED = 0.1  # the change in any channel, of the full range, from which a pixel counts as moving
CHANGED = 8  # of 255: the difference in any channel from which a pixel has changed, or is drawn wrong
REPRODUCED_SEQUENCES = 64
RECONSTRUCTION = "reconstruction_{}"

Measure = Callable[[Tensor, Tensor], Tensor]
"""A score [B] for pictures and their targets, [B, C, H, W] in [0, 1]."""
Predicted = tuple[str, Observation | None, list[bool]]
"""The pattern of a score's name, the prediction (None for the mean frame), and the rows that count."""


@dataclass
class PredictionBenchmark:
    """Images are scored by PSNR and by the `measures`, and other fields by squared error relative to their variance.

    A score is the mean over steps 1 to `horizon`. Its list by horizon then doubles the step up to `long_horizon`,
    with a quarter as many starts. Padding and absent cameras are masked.

    PSNR hardly notices a missing ball. `changes` adds the share of changed pixels that are drawn right, if any changed.
    """

    heldout: Callable[[], ReplayBuffer]
    agent: Agent
    horizon: int
    count: int = 256
    long_horizon: int | None = None
    measures: Mapping[str, Measure] = field(default_factory=dict)
    changes: bool = False
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    def run(self) -> Scores:
        replay = self.heldout()
        candidates, steps = replay.full_sequences(self.horizon)
        starts = spread(candidates, self.count)
        self._measure_moments(replay, replay.rows(starts, steps + 1)[0])
        horizons, self._changes = list(range(1, steps + 1)), defaultdict[str, list[Tensor]](list)
        near, far = self._score(replay, starts, horizons), {}
        candidates, longest = replay.full_sequences(self.long_horizon or 0)
        if longest > steps and self.agent.world_model is not None:
            later = sorted({min(steps * 2**power, longest) for power in range(1, longest.bit_length() + 1)})
            far, horizons = self._score(replay, spread(candidates, -(-self.count // 4)), later), horizons + later
        scores = self._summarise(near, far, list(replay.spec.observations)) | {"blocks": _block_means(near)}
        scores |= _changed_pixel_shares(self._changes)
        if self.agent.world_model is not None:
            scores["horizons"] = horizons
        cameras = {key: self._summarise(near, far, [key]) for key in replay.spec.cameras}
        return scores | ({"cameras": {key: own for key, own in cameras.items() if own}} if cameras else {})

    def _measure_moments(self, replay: ReplayBuffer, rows: np.ndarray) -> None:
        """Compute each field's mean over the sequences' last frames, and its variance over all their frames.

        The last frames are the ones that are reconstructed, but they hardly vary once a policy reaches its goal.
        """
        count, self._means, self._variances = replay.spec.fitting(self.count), {}, {}
        ends, along = (replay.observations(spread(each, count)) for each in (rows[:, -1], rows.flatten()))
        for key in replay.spec.observations:
            self._means[key] = masked_mean(*self._masked_floats(replay, key, ends), 0)
            values, real = self._masked_floats(replay, key, along)
            self._variances[key] = masked_mean((values - masked_mean(values, real, 0)).square(), real).item() or 1.0

    def _score(self, replay: ReplayBuffer, ends: np.ndarray, steps: list[int]) -> dict[tuple[str, str], list[Tensor]]:
        """Return the scores [B, S] by name and field, for the sequences that have the field."""
        found: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        batch = max(replay.spec.fitting(BATCH * len(steps)) // len(steps), 1)
        others = replay.sample_others(ends, steps[-1])
        for part in np.array_split(np.arange(len(ends)), -(-len(ends) // batch)):
            rows, other_rows = (replay.rows(each[part], steps[-1] + 1)[0] for each in (ends, others))
            real = replay.observations(rows[:, [0, *steps]])
            predictions = list(self._predictions(replay, rows, other_rows, real, steps))
            if self.changes and steps[0] == 1:
                reproduced = part % -(-len(ends) // REPRODUCED_SEQUENCES) == 0
                self._count_changes(replay, rows, real, {name: each for name, each, _ in predictions}, reproduced)
            size = replay.spec.fitting(len(part), COMPARED_VALUES // len(steps))
            for first in range(0, len(part), size):
                for name, key, values in self._compare_rows(replay, real, predictions, slice(first, first + size)):
                    found[name, key].append(values.cpu().double())
        return found

    def _compare_rows(
        self, replay: ReplayBuffer, real: Observation, predictions: list[Predicted], rows: slice
    ) -> Iterator[tuple[str, str, Tensor]]:
        """Yield the name, the field and the values [B, S] of each score, for some rows of a batch."""
        for key in replay.spec.observations:
            frames, masks = self._masked_floats(replay, key, {name: value[rows] for name, value in real.items()})
            for pattern, prediction, counted in predictions:
                truth, mask = (x[:, -1:] if "reconstruction" in pattern else x[:, 1:] for x in (frames, masks))
                predicted = self._means[key] if prediction is None else self._floats(replay, key, prediction[key][rows])
                has = mask.flatten(1).any(1) & torch.as_tensor(counted[rows], device=mask.device)
                if has.any():
                    compared = (predicted.expand_as(truth)[has], truth[has], mask[has])
                    for metric, values in self._compare(replay, key, *compared):
                        yield pattern.format(metric), key, values
                    if self.measures and key in replay.spec.cameras and "reconstruction" not in pattern:
                        yield pattern.format("moving_error"), key, _moving_error(*compared, frames[has, :1])

    def _predictions(
        self, replay: ReplayBuffer, rows: np.ndarray, others: np.ndarray, real: Observation, steps: list[int]
    ) -> Iterator[Predicted]:
        agent, model, every = self.agent, self.agent.world_model, [True] * len(rows)
        if steps[0] == 1:
            rebuilt = reconstruct(agent, replay, rows[:, -1], {key: value[:, -1] for key, value in real.items()})
            yield RECONSTRUCTION, {key: value[:, None] for key, value in rebuilt.items()}, every
            yield RECONSTRUCTION + "_mean_frame", None, every
        if model is None:
            return
        state = model.start(replay.batch_at(rows[:, 0], model.info.context))
        yield "{}", agent.decode(open_loop(model, state, replay.actions_between(rows), steps)), every
        yield "{}_repeat_last", {key: value[:, :1] for key, value in real.items()}, every
        acted = [bool(replay.known_actions(each).any()) for each in replay.episodes[rows[:, 0]]]
        if any(acted):
            shuffled = open_loop(model, state, replay.actions_between(others), steps)
            yield "{}_shuffled_actions", agent.decode(shuffled), acted
        if isinstance(replay, NavigationReplayBuffer) and steps[0] == 1 and steps[-1] <= replay.longest:
            jumps = [open_loop(model, state, replay.actions_between(rows[:, [0, step]])) for step in steps]
            joined = {key: torch.cat([each[key] for each in jumps], 1) for key in jumps[0]}
            yield "{}_one_jump", agent.decode(joined), every

    def _count_changes(
        self, replay: ReplayBuffer, rows: np.ndarray, real: Observation, predictions: dict[str, Any], chosen: np.ndarray
    ) -> None:
        """Count the changes in the predicted frames, and in the reconstructed frames of the `chosen` sequences."""
        cameras = {key: without_padding(real, key) for key in replay.spec.cameras}
        for name in predictions.keys() & {"{}", "{}_repeat_last"}:
            for key, frames in cameras.items():
                self._changes[name.format("predicted")].append(_count(predictions[name][key], frames, frames[:, :-1]))
        if chosen.any():
            first = replay.observations(replay.first_rows[replay.episodes[rows[chosen, :1]]])
            later = {key: value[chosen, 1:].flatten(0, 1) for key, value in real.items()}
            rebuilt = reconstruct(self.agent, replay, rows[chosen, 1:].flatten(), later)
            for key, frames in cameras.items():
                drawn = rebuilt[key].unflatten(0, (chosen.sum(), -1))
                for name, earlier in (("previous", frames[chosen, :-1]), ("first", without_padding(first, key))):
                    self._changes[f"reproduced_since_{name}"].append(_count(drawn, frames[chosen], earlier))

    def _compare(
        self, replay: ReplayBuffer, key: str, prediction: Tensor, truth: Tensor, real: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        error = masked_mean((prediction - truth).square().flatten(2), real.flatten(2), 2)
        if replay.spec.observations[key].kind != "image":
            yield "mse", error / self._variances[key]
            return
        yield "psnr", psnr(error)
        sizes = torch.stack([real[:, 0, :, 0, 0].sum(1), real[:, 0, 0, :, 0].sum(1)], 1)
        for name, measure in self.measures.items():
            values = torch.empty_like(error)
            for size in sizes.unique(dim=0):
                same = (sizes == size).all(1)
                cut = (x[same, :, : size[0], : size[1]].flatten(0, 1).movedim(3, 1) for x in (prediction, truth))
                values[same] = measure(next(cut), next(cut)).float().to(error.device).view(-1, error.shape[1])
            yield name, values

    @staticmethod
    def _summarise(near: dict[Any, list[Tensor]], far: dict[Any, list[Tensor]], keys: list[str]) -> Scores:
        scores: Scores = {}
        for name in dict.fromkeys(name for name, key in near if key in keys):
            parts = ([each for key in keys for each in found.get((name, key), ())] for found in (near, far))
            by_horizon = [torch.cat(part).mean(0) for part in parts if part]
            scores[name] = by_horizon[0].mean().item()
            if not name.startswith(RECONSTRUCTION.format("")):
                scores[f"{name}_by_horizon"] = torch.cat(by_horizon).tolist()
        return scores

    @staticmethod
    def _floats(replay: ReplayBuffer, key: str, values: Tensor) -> Tensor:
        field = replay.spec.observations[key]
        return values / 255 if field.kind == "image" else field.features(values)

    @classmethod
    def _masked_floats(cls, replay: ReplayBuffer, key: str, observation: Observation) -> tuple[Tensor, Tensor]:
        """Return a field's `_floats` and their mask."""
        values = cls._floats(replay, key, observation[key])
        mask = observation.get(real_key(key), values.new_ones(1, dtype=torch.bool))
        return values, (mask[..., :1] if replay.spec.observations[key].classes else mask).expand_as(values)


@dataclass
class GoalBenchmark:
    """The goal lies `len_traj_pred` steps ahead. Distances are from a plan's end, in the data's units."""

    heldout: Callable[[], Any]
    simulator: Simulator
    goals: int
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    def run(self) -> Scores:
        replay: NavigationReplayBuffer = self.heldout()
        candidates, steps = replay.full_sequences(replay.longest)
        rows = replay.rows(candidates, steps + 1)[0]
        mean_move = displacement(replay.poses[rows[:, 0]], replay.poses[rows[:, -1]]).mean(0)
        rows = spread(rows, self.goals)
        model, plans = self.simulator.model, []
        for pair in rows[:, None, [0, -1]]:  # One goal at a time, since each has a batch of candidates.
            state = model.start(replay.batch_at(pair[:, 0], model.info.context))
            planner = self.simulator.planner(replay.observations(pair[:, 1]))
            plans.append(planner.plan(state, planner.initial_plan(1, replay.device), planner.goal))
        plan = torch.cat(plans)
        baselines = {
            "": replay.moves_of(plan),
            "_standing_still": np.zeros((len(rows), 0, 3)),
            "_random": replay.moves_of(2 * torch.rand_like(plan) - 1),
            "_mean_move": np.tile(mean_move, (len(rows), 1, 1)),
        }
        scores = {}
        for name, moves in baselines.items():
            pose = replay.poses[rows[:, 0]]
            for move in moves.swapaxes(0, 1):
                pose = moved(pose, move)
            errors = (pose - replay.poses[rows[:, -1]])[:, :2]
            scores[f"goal_distance{name}"] = np.linalg.norm(errors, axis=1).mean().item()
        return scores


def reconstruct(agent: Agent, replay: ReplayBuffer, rows: np.ndarray, observations: Observation) -> Observation:
    """Encode and decode the `observations` of these rows, after the frames before them if the model needs those."""
    model = agent.world_model
    if model is not None and model.info.filters:
        return agent.render(model.start(replay.batch_at(rows, model.info.context)))
    return agent.reconstruct(observations)


def _count(drawn: Tensor, frames: Tensor, earlier: Tensor) -> Tensor:
    """Return [2, T] for frames [B, 1 + T, H, W, C]: the changed pixels that are drawn right, and all changed pixels."""
    truth = frames[:, 1:]
    wrong, changed = ((truth.maximum(each) - truth.minimum(each)).amax(-1) > CHANGED for each in (drawn, earlier))
    return torch.stack([changed & ~wrong, changed]).sum((1, 3, 4)).cpu()


def _changed_pixel_shares(counts: Mapping[str, list[Tensor]]) -> Scores:
    scores: Scores = {}
    for name, batches in sorted(counts.items()):
        right, changed = torch.stack(batches).sum(0).double()
        if name.startswith("predicted") and changed.all():
            scores[f"changed_pixels_{name}_by_horizon"] = (right / changed).tolist()
        elif name.startswith("reproduced") and changed.any():
            scores[f"changed_pixels_{name}"] = (right.sum() / changed.sum()).item()
    shares = [share for name, share in scores.items() if "reproduced" in name]
    return scores | ({"changed_pixels_reproduced": min(shares)} if shares else {})


def _moving_error(prediction: Tensor, truth: Tensor, real: Tensor, start: Tensor) -> Tensor:
    """Return the mean absolute error [B, S], from 0 to 255, of the pixels that differ from the starting frame's."""
    moved = ((truth - start).abs() > MOVED).any(4, keepdim=True) & real
    return 255 * masked_mean((prediction - truth).abs().flatten(2), moved.flatten(2), 2)


def _block_means(scores: Mapping[tuple[str, str], list[Tensor]]) -> dict[str, list[float]]:
    """Return each score's means over `BLOCKS` runs of consecutive sequences, for its confidence interval.

    Neighbouring sequences share frames and are not independent, while blocks nearly are (the method of batch means).
    """
    blocks: dict[str, list[list[Tensor]]] = defaultdict(lambda: [[] for _ in range(BLOCKS)])
    for (name, _), batches in scores.items():
        for block, values in zip(blocks[name], torch.cat(batches).mean(1).tensor_split(BLOCKS), strict=True):
            block.extend(values)
    return {name: [torch.stack(block).mean().item() for block in each if block] for name, each in blocks.items()}
