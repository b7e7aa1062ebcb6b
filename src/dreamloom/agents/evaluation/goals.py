"""The navigation benchmark: plan toward held-out frames, and measure the distance to their true positions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from dreamloom.agents.simulator import Simulator
from dreamloom.data.navigation import NavigationReplayBuffer
from dreamloom.data.poses import displacement, moved
from dreamloom.data.replay import spread
from dreamloom.training.evaluation import Scores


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
            scores[f"goal_distance{name}"] = (
                np.linalg.norm((pose - replay.poses[rows[:, -1]])[:, :2], axis=1).mean().item()
            )
        return scores
