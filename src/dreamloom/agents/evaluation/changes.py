"""How much of what changes on a screen the model gets right. PSNR hardly notices a missing ball or a wrong digit."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.imagined_env import open_loop
from dreamloom.core.batched import without_padding
from dreamloom.data.replay import ReplayBuffer, spread
from dreamloom.training.evaluation import Scores

TOLERANCE = 8  # of 255, in each channel
SEQUENCES, BATCH = 64, 8


@dataclass
class ChangeBenchmark:
    """Scores the share of changed pixels that are drawn right, pooled over sequences and cameras.

    A score is absent if no pixel changed.
    """

    heldout: Callable[[], ReplayBuffer]
    agent: Agent
    horizon: int
    count: int
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    def run(self) -> Scores:
        replay = self.heldout()
        candidates, steps = replay.full_sequences(self.horizon)
        ends, counts = spread(candidates, min(self.count, SEQUENCES)), defaultdict(list)
        batch = max(replay.spec.fitting(BATCH * (steps + 1)) // (steps + 1), 1)
        for part in np.array_split(ends, -(-len(ends) // batch)):
            for name, drawn, truth, earlier in self._comparisons(replay, replay.rows(part, steps + 1)[0]):
                counts[name].append(count_changes(drawn, truth, earlier))
        totals = {name: torch.stack(each).sum(0).double() for name, each in counts.items()}
        scores: Scores = {}
        for name, (right, changed) in totals.items():
            if name.startswith("predicted") and changed.all():
                scores[f"changed_pixels_{name}_by_horizon"] = (right / changed).tolist()
            elif name.startswith("reproduced") and changed.any():
                scores[f"changed_pixels_{name}"] = (right.sum() / changed.sum()).item()
        shares = [share for name, share in scores.items() if "reproduced" in name]
        return scores | ({"changed_pixels_reproduced": min(shares)} if shares else {})

    def _comparisons(self, replay: ReplayBuffer, rows: np.ndarray) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """Yield a score's name, with the drawn frames, the real ones and those before the change, each [B, T, ...]."""
        agent, model, real = self.agent, self.agent.world_model, replay.observations(rows)
        first = replay.observations(replay.first_rows[replay.episodes[rows[:, :1]]])
        rebuilt = agent.reconstruct({key: value[:, 1:].flatten(0, 1) for key, value in real.items()})
        if model is not None:
            state = model.start(replay.batch_at(rows[:, 0], model.info.context))
            predicted = agent.decode(open_loop(model, state, replay.actions_between(rows)))
        for key in replay.spec.cameras:
            frames = without_padding(real, key)
            truth, previous, drawn = frames[:, 1:], frames[:, :-1], rebuilt[key].unflatten(0, (len(rows), -1))
            yield "reproduced_since_previous", drawn, truth, previous
            yield "reproduced_since_first", drawn, truth, without_padding(first, key)
            if model is not None:
                yield "predicted", predicted[key], truth, previous
                yield "predicted_repeat_last", frames[:, :1], truth, previous


def count_changes(drawn: Tensor, truth: Tensor, earlier: Tensor) -> Tensor:
    """Return [2, T] for frames [B, T, H, W, C]: the changed pixels that are drawn right, and all changed pixels."""
    wrong, changed = ((truth.maximum(each) - truth.minimum(each)).amax(-1) > TOLERANCE for each in (drawn, earlier))
    return torch.stack([changed & ~wrong, changed]).sum((1, 3, 4)).cpu()
