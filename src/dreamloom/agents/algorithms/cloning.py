"""Behaviour cloning of action chunks, and its improvement in the world model."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Algorithm, Stage
from dreamloom.agents.context import RunContext
from dreamloom.agents.evaluation.imitation import ImitationBenchmark, recorded_input
from dreamloom.agents.imagined_env import penalised
from dreamloom.agents.policies.flow import ChunkPolicy
from dreamloom.config.layers import Layer
from dreamloom.config.schema import Config
from dreamloom.config.typed import Count, Fraction, Limit, Natural
from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Metrics, Start, State
from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import masked_mean
from dreamloom.training.learner import Objective

FULL_STEPS = 25_000  # of recordings, from which a round has all of the recipe's updates
LEAST_UPDATES = {"policy_updates": 140, "world_model_updates": 20}
CALIBRATION_SAMPLES, CALIBRATION_BATCH, ROUND_SAMPLES = 2048, 128, 512


class Examples(NamedTuple):
    history: Start
    chunks: Tensor  # [B, chunk, A]
    known: Tensor  # [B, chunk, A]
    returns: Tensor  # [B], of the recorded actions
    rewarded: Tensor  # [B]


@dataclass(eq=False)
class Cloning(Algorithm):
    """Imitates the recorded chunks. Where there are rewards, a critic learns the value of the recorded behaviour.

    From round `agent.improvement_start`, part of each batch imitates the best of several chunks instead, by imagined
    rewards and that value. The candidates are the policy's own samples, so the model is asked only near the data.

    Args:
        improvement_start: The first round in which the policy improves in the world model. With null it only imitates.
        improved_share: The share of each batch that then imitates the best candidate, in place of the recording.
        candidates: The chunks that are imagined from each of those states.
    """

    ctx: RunContext
    improvement_start: Natural | None = None
    improved_share: Fraction = 0.5
    candidates: Annotated[Count, Limit(1024)] = 8
    needs_rewards = False
    validation_metric: ClassVar[str | None] = "heldout_action_error"

    def __post_init__(self) -> None:
        super().__post_init__()
        replay = self.replay
        episodes = range(len(replay.store))
        self._known = np.array([replay.known_actions(number) for number in episodes])
        self._rewarded = np.array([replay.store.metadata(number).get("rewarded", True) for number in episodes])

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        if not config.dataset.is_set or agent.world_model is None:
            raise UserError("agent.algorithm=cloning imitates recordings. Set dataset.data_dir.")
        if not isinstance(agent.policy, ChunkPolicy):
            raise UserError("agent.algorithm=cloning needs policy.target=visuomotor or flow. Use the recipe 'clone'.")
        info = agent.world_model.info
        if agent.policy.reads_latents and agent.policy.frames > (kept := 1 if info.feature_shape else info.context):
            raise UserError(f"{config.stage_2.target} keeps {kept} frame(s), so policy.params.frames may be no more.")

    @classmethod
    def defaults(cls, config: Config, spec: Spec, steps: int) -> Layer:
        """Shorten the recipe's rounds for few recordings with cameras, on which more updates would only memorise."""
        share = min(steps / FULL_STEPS, 1) ** 1.5
        updates = {key: max(round(share * getattr(config.agent, key)), least) for key, least in LEAST_UPDATES.items()}
        return {"agent": updates} if spec.cameras else {}

    @classmethod
    def is_capturable(cls, agent: Agent) -> bool:
        return True  # The loss does not run the world model.

    def objectives(self) -> list[Objective]:
        return [*super().objectives(), self._policy_objective(self._sample, self._loss)]

    def stages(self, round: int, env_steps: int) -> list[Stage]:
        stages = super().stages(round, env_steps)
        calibrates = round == 0 and hasattr(self.agent.policy, "calibrate")
        return [*stages[:-1], *[Stage("calibrate", 1, call=self._calibrate_policy)] * calibrates, *stages[-1:]]

    def round_metrics(self) -> dict[str, float]:
        scores = ImitationBenchmark(self.ctx, self.target, ROUND_SAMPLES).run()
        return {key: value for key, value in scores.items() if isinstance(value, float)}

    def _calibrate_policy(self) -> None:
        size = self.agent.spec.fitting(CALIBRATION_BATCH)
        batches = (self._recorded(size)[1] for _ in range(math.ceil(CALIBRATION_SAMPLES / size)))
        self.agent.policy.calibrate(
            ({key: value[:, -1] for key, value in each.history.frames.items()}, each.chunks, each.known)
            for each in batches
        )
        self.target.policy.load_state_dict(self.agent.policy.state_dict())

    @torch.no_grad()
    def _recorded(self, size: int) -> tuple[np.ndarray, Examples]:
        """Sample rows [B, 1 + chunk] and their examples, without returns."""
        replay = self.replay
        rows, taken = replay.sample_chunks(size, self.agent.policy.chunk)
        episodes = replay.episodes[rows[:, 0]]
        known, rewarded = (
            to_device(torch.from_numpy(each), replay.device)
            for each in (taken[..., None] & self._known[episodes, None], self._rewarded[episodes])
        )
        history, chunks = recorded_input(self.target, replay, rows[:, 0]), replay.actions_between(rows)
        return rows, Examples(history, chunks, known, torch.zeros_like(chunks[:, 0, 0]), rewarded)

    @torch.no_grad()
    def _sample(self, size: int) -> Examples:
        replay, policy, model = self.replay, self.target.policy, self.target.world_model
        rows, examples = self._recorded(size)
        if not self._rewarded.any():
            return examples
        rewards, discount = replay.discounted_rewards(rows, self.config.agent.gamma)
        returns = rewards + discount * policy.value(policy.features(recorded_input(self.target, replay, rows[:, -1])))
        if self.improved_share and self.improvement_start is not None and self.position.round >= self.improvement_start:
            count = max(round(self.improved_share * size), 1)
            state = model.start(replay.batch_at(rows[:count, 0], model.info.context))
            examples.chunks[:count] = self._best_chunks(state, policy.features(examples.history)[:count])
            examples.known[:count] = examples.known[:count, :1].clone()
        return examples._replace(returns=returns)

    def _best_chunks(self, state: State, features: Tensor) -> Tensor:
        """Imagine each state's candidates with the same noise, so that they differ only by their actions."""
        model, policy, settings = self.target.world_model, self.target.policy, self.config.agent
        count, action = self.candidates, self.agent.spec.action
        chunks = policy.generate(features.repeat_interleave(count, 0), noisy=True)
        chunks = action.features(action.argmax(chunks)) if action.classes else chunks
        state = {name: value.repeat_interleave(count, 0) for name, value in state.items()}

        def imagine(state: State, action: Tensor) -> tuple:
            if model.info.noise_shape is None:
                return model.imagine(state, action)
            noise = torch.randn(len(features), *model.info.noise_shape, device=features.device)
            return model.imagine(state, action, noise=noise.repeat_interleave(count, 0))

        step = penalised(imagine, settings.uncertainty_penalty)
        total, discount = torch.zeros_like(chunks[:, 0, 0]), torch.ones_like(chunks[:, 0, 0])
        for each in chunks.unbind(1):
            prediction, state = step(state, each)
            total, discount = total + discount * prediction.reward, discount * settings.gamma
            discount = discount * (1 - prediction.termination)
        best = (
            (total + discount * policy.value(policy.features(self.target.policy_history(state))))
            .view(-1, count)
            .argmax(1)
        )
        return chunks.unflatten(0, (-1, count)).take_along_dim(best[:, None, None, None], 1)[:, 0]

    def _loss(self, examples: Examples) -> tuple[Tensor, Metrics]:
        policy = self.agent.policy
        features = policy.features(examples.history)
        terms = policy.losses(features, examples.chunks, examples.known)
        policy.returns.update(examples.returns)
        error = (policy.value(features) - examples.returns) / policy.returns.std
        terms["value"] = masked_mean(error.square(), examples.rewarded)
        return functools.reduce(torch.add, terms.values()), terms
