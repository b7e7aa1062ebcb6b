"""The registry of built-in classes by their names in a config. A new model or algorithm takes one entry here."""

import copy
import inspect

from dreamloom.algorithms.base import Algorithm
from dreamloom.algorithms.cloning import Cloning
from dreamloom.algorithms.imagination import Imagination
from dreamloom.algorithms.model_free import ModelFree
from dreamloom.algorithms.off_policy import OffPolicy
from dreamloom.algorithms.ppo import Ppo
from dreamloom.autoencoder.objects.model import ObjectAutoencoder
from dreamloom.autoencoder.rae import RepresentationAutoencoder
from dreamloom.autoencoder.screen.model import ScreenAutoencoder
from dreamloom.autoencoder.small import SmallAutoencoder
from dreamloom.autoencoder.vae import PretrainedVae
from dreamloom.config.schema import BUILT_SECTIONS, Config
from dreamloom.config.targets import Targets, find_class
from dreamloom.dynamics.ddt.model import DecoupledTransformer
from dreamloom.dynamics.joint.model import JointWorldModel
from dreamloom.dynamics.mlp import MlpWorldModel
from dreamloom.dynamics.objects import ObjectWorldModel
from dreamloom.dynamics.screen.model import ScreenWorldModel
from dreamloom.dynamics.transformer import FlowTransformer
from dreamloom.dynamics.video import VideoTransformer
from dreamloom.dynamics.warp.model import WarpWorldModel
from dreamloom.language.modules import KvWeaver, PlainLora, SoftPrompt, Trigger, Weaver
from dreamloom.policy.actor_critic import ActorCritic
from dreamloom.policy.flow import FlowPolicy
from dreamloom.policy.soft_actor_critic import SoftActorCritic
from dreamloom.policy.sprites import SpriteActorCritic
from dreamloom.tasks.base import DynamicTask, StaticTask
from dreamloom.tasks.games import TextArena
from dreamloom.tasks.gym import GymDialogue
from dreamloom.tasks.search import Search
from dreamloom.tasks.static import Gsm8k, ReasoningGym, Table

AUTOENCODERS = Targets(
    "stage_1",
    {
        "screen": ScreenAutoencoder,
        "objects": ObjectAutoencoder,
        "small": SmallAutoencoder,
        "rae": RepresentationAutoencoder,
    },
    offered=("spec", "image_size"),
)
WORLD_MODELS = Targets(
    "stage_2",
    {
        "joint": JointWorldModel,
        "screen": ScreenWorldModel,
        "objects": ObjectWorldModel,
        "mlp": MlpWorldModel,
        "video_transformer": VideoTransformer,
        "warp": WarpWorldModel,
    },
    offered=("spec", "latent_shape", "layout", "flow", "text_width", "text_dropout"),
)
POLICIES = Targets(
    "policy",
    {
        "actor_critic": ActorCritic,
        "sprites": SpriteActorCritic,
        "soft_actor_critic": SoftActorCritic,
        "flow": FlowPolicy,
    },
    offered=("spec", "latent_shape", "objects"),
)
ALGORITHMS: dict[str, type[Algorithm]] = {
    "imagination": Imagination,
    "model_free": ModelFree,
    "off_policy": OffPolicy,
    "ppo": Ppo,
    "cloning": Cloning,
}

IMAGE_AUTOENCODERS = Targets("stage_1", {"rae": RepresentationAutoencoder, "vae": PretrainedVae}, AUTOENCODERS.offered)
GENERATORS = Targets(
    "stage_2",
    {"transformer": FlowTransformer, "ddt": DecoupledTransformer},
    ("grid", "latent_shape", "flow", "condition", "repa"),
)

WEAVERS = Targets(
    "weaver",
    {"kv_weaver": KvWeaver, "weaver": Weaver, "soft_prompt": SoftPrompt, "lora": PlainLora},
    offered=("reasoner",),
)
TRIGGERS = Targets("trigger", {"trigger": Trigger}, offered=("reasoner",))
TASKS = Targets(
    "task",
    {
        "reasoning_gym": ReasoningGym,
        "table": Table,
        "gsm8k": Gsm8k,
        "search": Search,
        "textarena": TextArena,
        "gymnasium": GymDialogue,
    },
    offered=("dataset", "drop_overlap", "make_env"),
    bases=(StaticTask, DynamicTask),
)


def builtin(section: str) -> dict[str, type]:
    """Return a section's built-in targets, over all recipes."""
    registries = (AUTOENCODERS, IMAGE_AUTOENCODERS, WORLD_MODELS, GENERATORS, POLICIES, WEAVERS, TRIGGERS, TASKS)
    return {name: cls for each in registries if each.section == section for name, cls in each.builtin.items()}


def with_newer_params(stored: Config, config: Config) -> Config:
    """Add the params that a built-in class has gained since a run was stored. Their defaults keep its behaviour."""
    stored = copy.deepcopy(stored)
    for name in BUILT_SECTIONS:
        section = getattr(stored, name)
        if cls := builtin(name).get(section.target):
            defaults = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
            section.params = {key: defaults.get(key) for key in getattr(config, name).params} | section.params
    return stored


def find_algorithm(config: Config) -> type[Algorithm]:
    name = config.agent.algorithm or ("model_free" if config.agent.model_free else "imagination")
    return find_class(name, "agent.algorithm", ALGORITHMS, (Algorithm,))
