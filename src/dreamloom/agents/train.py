"""Training an agent: open the environment or the episodes, resolve the config, build the models, run the trainer."""

import dataclasses
import logging
import statistics
from contextlib import ExitStack, closing
from typing import Any

from dreamloom.agents.agent import Agent
from dreamloom.agents.context import RunContext
from dreamloom.agents.demonstrations import Demonstrations
from dreamloom.agents.evaluation.evaluator import check_evaluation
from dreamloom.agents.fine_tuning import spec_to_train
from dreamloom.agents.models import build_agent, navigation_spec, resolve_models
from dreamloom.agents.offline import READER_KEYS, Dataset, open_dataset, prepare_episodes, stored_image_size
from dreamloom.agents.run import AgentRun
from dreamloom.agents.simulator import check_planner
from dreamloom.agents.trainer import AgentTrainer
from dreamloom.config.checks import check_resumable
from dreamloom.config.layers import merge, section_of
from dreamloom.config.registry import ALGORITHMS, WORLD_MODELS
from dreamloom.config.resolve import ConfigLayers, only_origin, origin_of
from dreamloom.config.schema import LANGUAGE_SECTIONS, Config, freeze, navigates
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.launch import launched_rank
from dreamloom.core.seeds import set_seed
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore, is_store
from dreamloom.envs.atari import find_rom
from dreamloom.envs.real import NO_RANDOM_ACTIONS, check_copies, make_real_env
from dreamloom.envs.single import FROM_PYTHON, Factory
from dreamloom.envs.spaces import Spaces
from dreamloom.nn.pretrained.features import Features
from dreamloom.report.progress import Progress
from dreamloom.training.run_folder import RunFolder
from dreamloom.training.trust import require_trust

logger = logging.getLogger(__name__)

OTHER_PRODUCTS = (  # keys that only images or language read
    *(f"{name}.*" for name in ("dataset", "conditioning", "guidance", "repa", "gan", "distill", *LANGUAGE_SECTIONS)),
    *("eval.datasets.*", "eval.num_samples", "eval.batch_size", "misc.num_classes", "*.training.epochs"),
    *("training.num_workers", "training.sample_every", "training.*interval*", "!training.log_interval"),
)
SIZES = ("target", "params.*width", "params.*depth", "training.*batch_size")
FIXED = (  # on resuming
    *(
        "env.*",
        "!env.steps",
        "!env.parallel",
        "!env.autoreset",
        "!env.hardware",
        "conditioning.type",
        "conditioning.text_encoder.*",
    ),
    *(f"dataset.{key}" for key in ("data_dir", "mix", "demonstrations", "params.*", "heldout", "condition_type")),
    *(f"agent.{key}" for key in ("algorithm", "model_free", "clip_rewards", "life_ends")),
)


def train_agent(
    layers: ConfigLayers, folder: RunFolder, progress: Progress, factory: Factory | None, trust_code: bool
) -> AgentRun:
    layers, found, source = _open_data(layers, folder, progress, factory, trust_code)
    if source and not folder.stored:
        first = layers.peek("agent")
        layers = layers.for_data(layers.traits, ALGORITHMS.find(first).defaults(first, source.spec, source.transitions))
    config, metadata = layers.resolve(), source.all_metadata() if source else []
    foreign = [name for name in config.agent.params if not ALGORITHMS.takes(config, name)]
    config.agent.params = {name: value for name, value in config.agent.params.items() if name not in foreign}
    if source and not folder.stored:
        explicit = "image_size" in section_of(layers.asked, "training")
        config.training.image_size = stored_image_size(source, config.training.image_size, explicit)
    if folder.stored:  # Name a changed key, which is the cause of any difference in the spaces.
        check_resumable(folder.stored, dataclasses.replace(folder.stored, env=config.env), folder.path, FIXED)
    stored_spec = spec_to_train(config, folder.path, found)
    _resolve_conditioning(config, metadata, resumed=folder.stored is not None)
    resolve_models(config)
    freeze(config)
    folder.check(config, FIXED)
    spec = navigation_spec(stored_spec, config) if navigates(config) else stored_spec
    ctx = RunContext(folder.path, config, spec, choose_device(config.training.device), factory)
    if source and config.env.id and config.eval.kind != "none":
        ctx.make_env().close()
    set_seed(config.training.global_seed)  # The initial weights must not depend on what an environment drew.
    agent, state = build_agent(config, spec, ctx.device), folder.state
    ALGORITHMS.find(config).check(config, agent)
    unused = unused_keys(config, agent, imports=not (folder.stored is None and isinstance(source, EpisodeStore)))
    layers.refuse_unused(config, [*unused, *(f"agent.{name}" for name in foreign)])
    _check(ctx, agent, metadata, state)
    demonstrations = None
    if config.dataset.demonstrations and not is_store(folder.path / "episodes"):
        demonstrations = Demonstrations(config, spec, progress, launched_rank() > 0)
    subject = f"the episodes of {config.dataset.source}" if source else config.env.id
    with folder.training(config, agent.modules, subject) as loop, ExitStack() as stack:
        env = None
        if loop.dist.is_main and source:
            prepare_episodes(source, config, folder.path, progress, stored_spec)
        elif loop.dist.is_main:
            env = stack.enter_context(closing(ctx.make_env(config.env.num_envs)))
            env.spaces.announce()
            if demonstrations:
                demonstrations.store(folder.path)
            # `_check` found no damage up to the checkpoint, and later steps are collected again.
            saved = state["collector"]["recorder"]["chunks"] if state else 0
            EpisodeStore.create(folder.path / "episodes", spec, origin_of(config), saved).repair()
        loop.dist.wait()
        if source and state is None:
            loop.end_stage("import", 0)
        AgentTrainer(ctx, agent, env, loop, progress).run(state)
    return AgentRun(folder.path, config, factory)


def _open_data(
    layers: ConfigLayers, folder: RunFolder, progress: Progress, factory: Factory | None, trust_code: bool
) -> tuple[ConfigLayers, Spec | Spaces, Dataset | None]:
    """Return the layers with the defaults for this data, the spec or the spaces, and offline the episodes."""
    first = layers.peek("agent", "dataset", "env")
    traits = ["model_free"] * (first.agent.target == "model_free" or first.agent.model_free)
    traits += ["offline"] if first.dataset.is_set else ["with_atari"] * bool(find_rom(first.env.id))
    settings = layers.for_data(traits).peek("env", "dataset", "training")
    source, origin, rewarded = None, None, True
    found: Spec | Spaces
    if settings.dataset.is_set:
        if "model_free" in traits:
            raise UserError(
                "A model-free agent learns in the real environment. Drop dataset.data_dir or agent.model_free."
            )
        source = open_dataset(settings, progress, launched_rank() > 0, folder.path if folder.stored else None)
        found = spec = source.spec
        rewarded = any(each.get("rewarded", True) and each.get("actions", True) for each in source.all_metadata())
        stated = only_origin(source.origin) if isinstance(source, EpisodeStore) else {}
        named, recorded = (section_of(each, "env").get("id") for each in (layers.asked, stated))
        if folder.stored is None and named in (None, recorded):
            origin = stated if recorded and (factory or recorded != FROM_PYTHON) else {"env": {"id": ""}}
            if named is None:
                require_trust(layers.for_data(traits, origin).peek("env"), source.path, trust_code)
    elif not settings.env.id:
        example = "Name an environment, such as env.id=Pong, or recordings, such as dataset.data_dir=videos"
        raise UserError(f"env.id is empty and dataset.data_dir is not set. {example}.")
    else:
        settings.env.parallel = False
        with closing(make_real_env(settings, 1, factory)) as env:
            if folder.stored is not None and is_store(folder.path / "episodes"):
                env.spaces.read_as(EpisodeStore(folder.path / "episodes").spec)
            found, spec = env.spaces, env.spaces.spec
            layers = dataclasses.replace(layers, overrides=merge(layers.overrides, env.overrides))
    traits = ["with_cameras"] * bool(spec.cameras) + traits + ["without_cameras"] * (not spec.cameras)
    return layers.for_data(traits + ["with_rewards"] * rewarded, origin), found, source


def _resolve_conditioning(config: Config, metadata: list[dict[str, Any]], resumed: bool) -> None:
    """Fill in the keys that depend on the episodes' poses or texts."""
    dataset = config.dataset
    if navigates(config):
        if without := [each for each in metadata or [{}] if "spacing" not in each]:
            raise UserError(
                f"Navigation needs the position and yaw of each frame, and {without[0].get('name', 'an episode')} of "
                f"{dataset.data_dir} has none. Give data in NWM's layout, or use the recipe 'video'."
            )
        spacings = [each["spacing"] for each in metadata if each["spacing"]]
        dataset.params.waypoint_spacing = dataset.params.waypoint_spacing or statistics.median(spacings or [1.0])
    elif config.conditioning.type is None and not resumed and WORLD_MODELS.takes(config, "text_width"):
        texts = {each.get("text", "") for each in metadata}
        config.conditioning.type = dataset.condition_type or ("text" if len(texts) > 1 else "none")
    if config.conditioning.type == "label":
        raise UserError("Recordings have no labels. Set conditioning.type to text or none.")


def unused_keys(config: Config, agent: Agent, imports: bool = False) -> list[str]:
    """Return glob patterns for the keys that this agent does not read. A later one wins, and "!" marks an exception.

    Sizes that a model or a stage would have are accepted without it, since scripts pass them to every recipe alike.
    """
    offline, encoder, model = config.dataset.is_set, agent.autoencoder, agent.world_model
    trains_encoder, fits_encoder = hasattr(encoder, "loss"), hasattr(encoder, "fit")
    shown = bool(config.dataset.demonstrations)
    offered = ("flow", "denoising_steps", "text_width")
    reads_flow, reads_steps, reads_text = (model is not None and WORLD_MODELS.takes(config, each) for each in offered)
    unused_if = [
        (config.agent.longest_hold is not None, ["agent.warmup_hold"]),
        (not offline, ["training.epochs"]),
        (offline, ["env.steps", "agent.warmup_*", "agent.round_steps", "agent.*_hold"]),
        (offline, [f"!dataset.{key}" for key in ("data_dir", "mix", "heldout", "strict")]),
        (offline and imports, [f"!{key}" for key in READER_KEYS]),
        (not offline, ["!dataset.demonstrations"]),
        (shown, ["agent.warmup_*", "agent.*_hold", "!dataset.strict", *(f"!{key}" for key in READER_KEYS)]),
        (not shown, ["agent.imitation_weight"]),
        (not config.env.id, ["env.*", "!env.id", "!env.num_envs", "!env.parallel", "!env.hardware"]),
        (encoder is None, ["stage_1.*", "misc.latent_size"]),
        (not trains_encoder, ["stage_1.training.*", "agent.autoencoder_updates", "agent.refit_updates"]),
        (not (trains_encoder or fits_encoder), ["agent.refit_rounds"]),
        (model is None, ["stage_2.*", "planner.*", "agent.life_ends", "agent.uncertainty_penalty"]),
        (model is None and not trains_encoder, ["agent.recency", "agent.early_share"]),
        (not reads_flow, ["transport.*", "sampler.*", "misc.time_dist_*"]),
        (reads_steps, ["!sampler.num_steps"]),
        (agent.policy is None, ["policy.*", *(f"agent.{name}" for name in config.agent.params)]),
        (bool(config.stage_1.target), ["!stage_1.target", "!stage_1.training.*batch_size"]),
        (True, [f"!{name}.{size}" for name in ("stage_2", "policy") for size in SIZES]),
        # The `ckpt` of a whole run loads the world model's own encoder.
        (model is not None and config.stage_1.ckpt == config.stage_2.ckpt, ["!stage_1.ckpt"]),
        (reads_text, ["!conditioning.*", "conditioning.arch.*", "!dataset.condition_type"]),
        (config.conditioning.type == "none", ["!conditioning.type"]),
        (navigates(config), ["!conditioning.type", "!dataset.condition_type", "!dataset.params.context_size"]),
        (navigates(config), ["!dataset.params.len_traj_pred", "!dataset.params.waypoint_spacing"]),
        (not config.eval.perceptual, ["features.*"]),
    ]
    unused = (pattern for applies, patterns in unused_if if applies for pattern in patterns)
    return [*OTHER_PRODUCTS, *unused, *ALGORITHMS.find(config).unused_keys(config)]


def _check(ctx: RunContext, agent: Agent, metadata: list[dict[str, Any]], state: dict[str, Any] | None) -> None:
    """Refuse what would fail later, before the folder is written."""
    config = ctx.config
    algorithm = ALGORITHMS.find(config)
    usable = [each for each in metadata if each.get("rewarded", True) or not algorithm.needs_rewards]
    if metadata and agent.policy is not None and not any(each.get("actions", True) for each in usable):
        raise UserError(
            f"No episode of {config.dataset.source} has actions"
            f"{' and rewards' * algorithm.needs_rewards} for the policy to learn from. The recipe 'video' trains a "
            "world model without them, 'clone' needs no rewards, and 'dreamloom data label' infers both."
        )
    check_evaluation(config, agent)
    if config.eval.actor == "planner" or navigates(config):
        check_planner(config, agent)
    if config.eval.perceptual and ctx.spec.cameras:  # Download the network now.
        _ = Features(config, agent.encoder_info.vision_encoder).encoder.fingerprint
    if config.dataset.is_set:
        if not ctx.spec.action.width and state is None:
            logger.info("The recordings have no actions to play with. 'dreamloom data label' learns some.")
        return
    if config.env.hardware and not (state or config.policy.ckpt or config.dataset.demonstrations):
        raise UserError(NO_RANDOM_ACTIONS)
    check_copies(config.env, config.env.num_envs)
    if config.env.steps < config.env.num_envs:
        raise UserError(f"env.steps ({config.env.steps}) must be at least env.num_envs ({config.env.num_envs}).")
    if state:
        if config.env.steps < state["env_steps"]:
            raise UserError(f"env.steps is {config.env.steps}, but the run has made {state['env_steps']} already.")
        recorded = state["collector"]["recorder"]
        store = EpisodeStore(ctx.path / "episodes", verify_from=None if launched_rank() else 0)  # Rank 0 reads it all.
        store.require(recorded["chunks"], recorded["digest"])
        store.require_appendable(ctx.spec, origin_of(config))
