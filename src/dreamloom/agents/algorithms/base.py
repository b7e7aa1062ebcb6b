"""The base of learning rules: the stages of a round, and the objectives of the models."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.imitation import Imitation
from dreamloom.config.layers import Layer
from dreamloom.config.schema import Config
from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import LATENT, Batch, Observation, State
from dreamloom.core.spec import Spec
from dreamloom.data.replay import ReplayBuffer, spread
from dreamloom.training.learner import Loss, Objective
from dreamloom.training.optim import frozen_copy

CALIBRATION_FRAMES, COST_FRAMES = 1024, 128
FIT_CLIPS, FIT_CLIP_FRAMES = 200, 12


def rounded_batch(size: float, most: int) -> int:
    """Round up to a multiple of 32, but not past `most`. On a CPU, each new shape costs a bfloat16 kernel for good."""
    return min(32 * math.ceil(size / 32), most)


class Stage(NamedTuple):
    """A stretch of data collection or of updates. It is logged as `stage/NAME`, and skipped if its amount is 0."""

    name: str
    amount: int  # environment steps if it collects, else updates
    objectives: tuple[str, ...] = ()  # updated in turn
    collect: Literal["random", "agent", "loss"] | None = None  # "loss": the objective's loss steps the collector
    call: Callable[[], None] | None = None  # runs once, in place of updates
    reads_latents: bool = True  # bring the latent cache up to date first
    saves: bool = True  # write a checkpoint when it begins
    updates_per_step: float = 0.0  # while the agent collects: of each objective, for each environment step


@dataclass
class TrainerState:
    """A run's position in its stages. Amounts are not stored, so that overrides apply on resuming."""

    round: int = 0
    round_steps: int = 0  # environment steps when the round began; offline, updates of the last objective
    round_rows: int = 0  # stored rows when the round began
    stage: int = 0
    stage_start: int | None = None  # the stage's counter when it began
    stage_chunks: int | None = None  # the store's chunks then, which are all that a stage's updates see

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass(eq=False)
class Algorithm:
    """A learning rule. A subclass adds an objective named "policy" to `objectives`, and may change `stages`.

    Further arguments of a subclass's constructor are set in the config as `agent.NAME`.
    """

    config: Config
    agent: Agent
    replay: ReplayBuffer
    needs_world_model: ClassVar[bool] = False
    needs_rewards: ClassVar[bool] = True  # in recordings, beside their actions
    acts_with_averages: ClassVar[bool] = True  # the policy reads the EMAs of the other models while it collects
    capturable: ClassVar[bool] = False  # its policy and its own losses follow the rules of `core.graphs.Graphed`
    takes_turns: ClassVar[bool] = False  # it leaves the host idle on a GPU, so several runs can share one process
    validation_metric: ClassVar[str | None] = None  # the key of `round_metrics` whose lowest value marks the best round

    def __post_init__(self) -> None:
        assert self.agent.target is not None
        self.target = self.agent.target  # the agent made of EMA weights
        self.targets: dict[str, nn.Module] = dict(self.target.modules)  # the EMA of each objective's module
        self.position = TrainerState()

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        """Raise `UserError` if the algorithm cannot train this agent, before the run's folder is written."""
        if cls.needs_world_model and agent.world_model is None:
            raise UserError(f"agent.algorithm={config.agent.target} needs a world model. Drop agent.model_free.")
        graphs = config.training.cuda_graphs is True
        if graphs and agent.world_model is not None and agent.world_model.info.batch_scale:
            raise UserError(
                f"training.cuda_graphs needs batches of a fixed size, and those of stage_2.target="
                f"{config.stage_2.target} depend on the data. Drop it, or use the recipe 'atari-objects-gpu'."
            )

    @classmethod
    def unused_keys(cls, config: Config) -> list[str]:
        """Return glob patterns of the shared keys that the algorithm does not read, which are then refused."""
        return []

    @classmethod
    def defaults(cls, config: Config, spec: Spec, steps: int) -> Layer:
        """Return the settings that suit recordings of so many steps. They replace the recipe's, not the user's."""
        return {}

    @classmethod
    def is_capturable(cls, agent: Agent) -> bool:
        """Whether the policy's update and the agent's step can each be a CUDA graph."""
        return cls.capturable and agent.world_model is not None and agent.world_model.info.capturable

    def target_of(self, objective: Objective) -> nn.Module:
        """Return the module that holds an objective's EMA."""
        if objective.name not in self.targets:
            self.targets[objective.name] = frozen_copy(objective.module)
        return self.targets[objective.name]

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs beyond the objectives' modules."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def objectives(self) -> list[Objective]:
        """Return one objective for each of the agent's modules, and for any further module such as a critic."""
        agent, settings, objectives = self.agent, self.config.agent, []
        if agent.autoencoder is not None:
            objectives.append(
                Objective(
                    "autoencoder",
                    agent.autoencoder,
                    self._sample_pairs,
                    lambda pairs: agent.autoencoder.loss(pairs),
                    settings.autoencoder_updates,
                    shardable=False,
                )
            )
        if agent.world_model is not None:
            model = agent.world_model
            objectives.append(
                Objective(
                    "world_model",
                    agent.modules["world_model"],
                    self._sample_sequences,
                    model.loss,
                    settings.world_model_updates,
                    capturable=model.info.capturable,
                )
            )
        return objectives

    def stages(self, round: int, env_steps: int) -> list[Stage]:
        """Return the stages of a round that begins after `env_steps` steps, or none when training is over.

        Round 0 collects with random actions and fits every model. Later rounds collect with the agent and update.
        Demonstrations take the place of round 0's steps. Offline nothing is collected, and there are `training.epochs`
        rounds. Checkpoints index into this list.
        """
        config, settings, info, modules = self.config, self.config.agent, self.agent.encoder_info, self.agent.modules
        offline, left, num_envs = config.dataset.is_set, config.env.steps - env_steps, config.env.num_envs
        if round >= config.training.epochs if offline else left < num_envs:
            return []
        wanted = settings.round_steps if round else settings.warmup_steps
        given = offline or (round == 0 and config.dataset.demonstrations)
        steps = 0 if given else min(max(wanted, num_envs), left) // num_envs * num_envs
        refits = round in settings.refit_rounds
        updates = info.has_loss * (settings.refit_updates * refits if round else settings.autoencoder_updates)
        calibrates = round == 0 or (info.fits and refits)
        # Fitting the autoencoder changes every latent, so the world model gets `catch_up` times as many updates.
        model_updates = settings.world_model_updates * (settings.catch_up if calibrates or updates else 1)
        plays = round or self._can_play_from_start()
        return [
            Stage("collect", steps, collect="agent")
            if plays
            else Stage("explore", steps, collect="random", reads_latents=False),
            Stage("calibrate", int(calibrates and "autoencoder" in modules), call=lambda: self._calibrate(round)),
            Stage("autoencoder", updates, ("autoencoder",), reads_latents=info.frozen_latents),
            Stage("world_model", model_updates * ("world_model" in modules), ("world_model",)),
            Stage("policy", settings.policy_updates * ("policy" in modules), ("policy",)),
        ]

    def round_metrics(self) -> dict[str, float]:
        """Return values to log at the end of each round."""
        return {}

    def _policy_objective(self, sample: Callable[[int], Any], loss: Loss, compilable: bool = True) -> Objective:
        updates, capturable = self.config.agent.policy_updates, self.is_capturable(self.agent)
        sample, loss = self._with_imitation(sample, loss)
        return Objective("policy", self.agent.policy, sample, loss, updates, compilable, False, capturable)

    def _with_imitation(self, sample: Callable[[int], Any], loss: Loss) -> tuple[Callable[[int], Any], Loss]:
        """Add the imitation of a run's demonstrations, if it has any, to a loss that trains the policy."""
        if self.replay.store.demonstrated.transitions and (weight := self.config.agent.imitation_weight):
            return Imitation(self.agent, self.replay, weight).added_to(sample, loss)
        return sample, loss

    def _can_play_from_start(self) -> bool:
        """Whether the policy is loaded, and so are the models whose latents it reads."""
        config, agent = self.config, self.agent
        if not (config.policy.ckpt and agent.policy.reads_latents):
            return bool(config.policy.ckpt)
        reads_model = agent.world_model is not None and agent.world_model.info.feature_shape
        return bool((config.stage_1.ckpt or agent.autoencoder is None) and (config.stage_2.ckpt or not reads_model))

    @torch.no_grad()
    def _sample_starts(self, size: int) -> State:
        """Return the states of the world model's EMA at about `size` stored frames."""
        model = self.target.world_model
        return model.start(self.replay.sample_contexts(size, model.info.context))

    def _sample_pairs(self, size: int) -> Observation:
        """Sample consecutive observations [B, 2, ...]. Where the encoder is frozen, add the newer one's latent."""
        replay = self.replay
        rows = replay.rows(replay.sample_indices(size), 2)[0]
        pairs = replay.observations(rows)
        if self.agent.encoder_info.frozen_latents and replay.encoder:
            pairs[LATENT] = to_device(replay.latents(rows[:, -1]), replay.device)
        return pairs

    def _sample_sequences(self, size: int) -> Batch:
        info = self.agent.world_model.info
        return self.replay.sample(
            self._scaled_batch(size),
            info.sequence_length,
            every_step=info.trains_every_step,
            burn_in=info.burn_in,
            choose_full=info.choose_full,
        )

    def _scaled_batch(self, size: int) -> int:
        """Scale a batch size by the model's `batch_scale` of the stored latents, if it has one."""
        share, replay = self.agent.world_model.info.batch_scale, self.replay
        if share is None or replay.encoder is None:
            return size
        return rounded_batch(size * share(replay.latents(spread(replay.transition_rows, COST_FRAMES))), size)

    def _calibrate(self, round: int) -> None:
        autoencoder, info, replay = self.agent.autoencoder, self.agent.encoder_info, self.replay
        if info.calibrates and round == 0:
            rows = spread(np.arange(replay.store.rows), replay.store.spec.fitting(CALIBRATION_FRAMES))
            autoencoder.calibrate(replay.observations(np.union1d(rows, replay.one_of_each_kind())))
        if info.fits:
            ends, steps = replay.full_sequences(FIT_CLIP_FRAMES - 1)
            autoencoder.fit(replay.observations(replay.rows(spread(ends, FIT_CLIPS), steps + 1)[0]))
        self.target.autoencoder.load_state_dict(autoencoder.state_dict())
