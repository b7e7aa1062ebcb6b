"""The job of the agent recipes: resolve the config, open the environment or the episodes, and build the agent."""

import dataclasses
import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.cloning import Cloning
from dreamloom.agents.algorithms.off_policy import OffPolicy
from dreamloom.agents.algorithms.pooled import Pooled
from dreamloom.agents.algorithms.ppo import Ppo
from dreamloom.agents.building import build_agent, navigation_spec, resolve_config
from dreamloom.agents.collector import replaced_keys
from dreamloom.agents.context import RunContext
from dreamloom.agents.offline import READER_KEYS, Dataset, open_dataset, prepare_episodes, stored_image_size
from dreamloom.agents.run import AgentRun
from dreamloom.agents.simulator import check_planner
from dreamloom.agents.trainer import AgentTrainer
from dreamloom.config.catalog import RECORDING_RECIPES
from dreamloom.config.defaults import SUCCESSIONS
from dreamloom.config.layers import merge
from dreamloom.config.resolve import only_origin, origin_of
from dreamloom.config.schema import MODEL_SECTIONS, Config, freeze, navigates
from dreamloom.core.devices import choose_device
from dreamloom.core.distributed import launched_rank
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import derive_seed, set_seed
from dreamloom.data.store import EpisodeStore
from dreamloom.datasets.recordings.scan import DatasetScan
from dreamloom.envs.make import check_copies, make_real_env
from dreamloom.envs.single import FROM_PYTHON
from dreamloom.models.registry import WORLD_MODELS, find_algorithm
from dreamloom.nn.pretrained.features import Features
from dreamloom.report.progress import Progress
from dreamloom.training.job import Request
from dreamloom.training.loop import Loop
from dreamloom.training.trust import require_trusted_env

logger = logging.getLogger(__name__)

UNUSED_KEYS = (
    *(f"{section}.*" for section in ("dataset", "conditioning", "guidance", "repa", "gan", "features")),
    *(f"eval.{key}" for key in ("datasets.*", "num_samples", "batch_size")),
    *(f"training.{key}" for key in ("epochs", "num_workers", "checkpoint_interval", "sample_every")),
    "training.keep_interval_checkpoints",
    *(f"{section}.training.epochs" for section in MODEL_SECTIONS),
    "misc.num_classes",
)
READ_OFFLINE = (
    *(f"dataset.{key}" for key in ("data_dir", "mix", "heldout", "strict", "condition_type")),
    "training.epochs",
)
READ_WITH_TEXT = ("conditioning.type", "conditioning.cfg_dropout_prob", "conditioning.text_encoder.*")
READ_IN_NAVIGATION = tuple(f"dataset.params.{key}" for key in ("context_size", "len_traj_pred", "waypoint_spacing"))
FLOW_KEYS = ("transport.*", "sampler.*", "misc.time_dist_shift_*")
OWN_KEYS = {
    Pooled: ("pool_size",),
    OffPolicy: ("return_steps", "expansion_steps", "pessimism", "action_spread", "exploration_bonus"),
    Ppo: ("replayed_share", "termination_penalty"),
    Cloning: ("improvement_start", "improved_share", "candidates"),
}


class AgentJob:
    fixed: tuple[str, ...] = (
        "env.*",
        "!env.steps",
        "!env.parallel",
        "dataset.data_dir",
        "dataset.mix",
        "dataset.params.*",
        "dataset.heldout",
        "dataset.condition_type",
        "conditioning.type",
        "conditioning.text_encoder.*",
        "agent.algorithm",
        "agent.model_free",
        "agent.clip_rewards",
        "agent.life_ends",
    )

    def __init__(self, request: Request) -> None:
        self.ctx, self.source = _configure(request)
        self.config = config = self.ctx.config
        self.description = f"the episodes of {_data_name(config)}" if self.source else config.env.id
        self.unused_keys = _unused_keys(config, self.source, resumed=request.stored is not None)
        if self.source and config.env.id:
            self.ctx.make_env(1, 0).close()
        set_seed(config.training.global_seed)  # The initial weights must not depend on what an environment drew.
        self.agent = build_agent(config, self.ctx.spec, self.ctx.device)
        self.modules = self.agent.modules
        find_algorithm(config).check(config, self.agent)
        _check_sizes(config, self.agent)
        if config.recipe in RECORDING_RECIPES and self.ctx.spec.cameras:  # Download now, to fail before training.
            _ = Features(config, self.agent.encoder_info.vision_encoder).encoder.fingerprint

    def check_resume(self, state: dict[str, Any], changes: dict[str, Any]) -> None:
        if "env.steps" in changes and not self.source and self.config.env.steps < state["env_steps"]:
            raise UserError(f"env.steps is {self.config.env.steps}, but the run has made {state['env_steps']} already.")
        if self.source is None:
            recorded = state["collector"]["recorder"]
            _verified(self.ctx.path / "episodes").require(recorded["chunks"], recorded["digest"])

    def train(self, loop: Loop, state: dict[str, Any] | None, progress: Progress) -> None:
        with ExitStack() as stack:
            env, path = None, self.ctx.path
            if self.source is None and loop.dist.is_main:
                seed = derive_seed(self.config.training.global_seed, "training")
                env = stack.enter_context(closing(self.ctx.make_env(self.config.env.num_envs, seed)))
                env.spaces.announce()
                # `check_resume` found no damage up to the checkpoint, and later steps are collected again.
                saved = state["collector"]["recorder"]["chunks"] if state else 0
                EpisodeStore.create(path / "episodes", self.ctx.spec, origin_of(self.config), saved).repair()
            elif self.source is not None and loop.dist.is_main:
                prepare_episodes(self.source, self.config, path, progress)
            loop.dist.wait()
            if self.source is not None and state is None:
                loop.end_stage("import", 0)
            trainer = AgentTrainer(self.ctx, self.agent, env, loop, progress)
            if state:
                trainer.resume(state)
            trainer.run()

    def open(self) -> AgentRun:
        return AgentRun(self.ctx.path, self.config, self.ctx.factory)


def _data_name(config: Config) -> str:
    return config.dataset.data_dir or "dataset.mix"


def _check_sizes(config: Config, agent: Agent) -> None:
    if not config.dataset.is_set:
        check_copies(config.env, config.env.num_envs)
    if config.eval.actor == "planner" or navigates(config):
        check_planner(config, agent)


def _verified(store: Path) -> EpisodeStore:
    """Open a store. Rank 0 alone reads all its bytes to check them."""
    return EpisodeStore(store, verify_from=None if launched_rank() else 0)


def _unused_keys(config: Config, source: Dataset | None, resumed: bool) -> tuple[str, ...]:
    read = [*READ_OFFLINE] if source else []
    read += READER_KEYS if isinstance(source, DatasetScan) or resumed else ()
    read += READ_WITH_TEXT if WORLD_MODELS.takes(config, "text_width") else ()
    read += (*READ_IN_NAVIGATION, "conditioning.type") if navigates(config) else ()
    read += ["features.*"] if config.recipe in RECORDING_RECIPES else ()
    if config.stage_2.target not in WORLD_MODELS.builtin or WORLD_MODELS.takes(config, "flow"):
        read += FLOW_KEYS  # The recipe may set these, so a user's model without a flow is not warned about.
    algorithm = find_algorithm(config)
    others = (f"agent.{key}" for owner, keys in OWN_KEYS.items() if not issubclass(algorithm, owner) for key in keys)
    return (*UNUSED_KEYS, *FLOW_KEYS, *others, *(f"!{key}" for key in read), *replaced_keys(config))


def _configure(request: Request) -> tuple[RunContext, Dataset | None]:
    """Resolve the config twice: once to find the observations, and again with the defaults that depend on them."""
    config, path, factory = request.resolve(), request.path, request.factory
    device, source, origin = choose_device(config.training.device), None, None
    metadata: list[dict[str, Any]] = []
    asked = merge(merge(request.inherited, request.file), request.overrides)
    named = asked.get("env", {}).get("id")
    succession = SUCCESSIONS.get(asked["recipe"])
    if succession and request.stored is None and (cause := succession.earlier_key(asked)):
        logger.info("%s is set, so the defaults are those of the recipe %s.", cause, succession.earlier)
    if config.dataset.is_set:
        source = open_dataset(config, request.progress, launched_rank() > 0, path if request.stored else None)
        spec, metadata = source.spec, source.all_metadata()
        stated = only_origin(source.origin) if isinstance(source, EpisodeStore) else {}
        recorded = stated.get("env", {}).get("id")
        if request.stored is None and named in (None, recorded):
            usable = recorded and (factory or recorded != FROM_PYTHON)
            origin = stated if usable else {"env": {"id": ""}}
    else:
        probe = dataclasses.replace(config, env=dataclasses.replace(config.env, parallel=False))
        with closing(make_real_env(probe, 1, 0, device, factory)) as env:
            if request.stored is not None and (path / "episodes" / "store.json").exists():
                env.spaces.read_as(EpisodeStore(path / "episodes").spec)
            spec = env.spaces.spec
            if env.num_envs > 1:  # The factory makes a vector environment.
                request.overrides = merge(request.overrides, {"env": {"num_envs": env.num_envs}})
    rewarded = source is None or any(each.get("rewarded", True) and each.get("actions", True) for each in metadata)
    traits = {"with_cameras": spec.cameras, "model_free": config.agent.model_free, "offline": source is not None}
    traits |= {"without_cameras": not spec.cameras, "with_rewards": rewarded}
    config = request.resolve([name for name, applies in traits.items() if applies], origin)
    if source and request.stored is None:
        explicit = "image_size" in asked.get("training", {})
        config.training.image_size = stored_image_size(source, config.training.image_size, explicit)
    if source and origin and named is None:
        require_trusted_env(config.env, source.path, request.trust_code)
    if issubclass(find_algorithm(config), Cloning):
        if metadata and not any(each.get("actions", True) for each in metadata):
            raise UserError(f"No episode of {_data_name(config)} has actions to clone. See 'dreamloom data label'.")
    elif config.policy.target and not rewarded:
        raise UserError(
            f"An agent learns from actions and rewards, and no episode of {_data_name(config)} has both. "
            "The recipe 'video' trains a world model without them, and 'clone' imitates actions."
        )
    if source and not spec.action.width and not navigates(config) and request.stored is None:
        logger.info("The recordings have no actions to play with. 'dreamloom data label' learns some.")
    resolve_config(config, metadata, resumed=request.stored is not None)
    freeze(config)
    return RunContext(
        path, config, navigation_spec(spec, config) if navigates(config) else spec, device, factory
    ), source
