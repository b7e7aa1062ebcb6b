"""The registry of built-in classes by their names in a config. A new model or algorithm takes one entry here."""

from dreamloom.agents.algorithms.base import Algorithm
from dreamloom.agents.algorithms.cloning import Cloning
from dreamloom.agents.algorithms.imagination import Imagination
from dreamloom.agents.algorithms.model_free import ModelFree
from dreamloom.agents.algorithms.off_policy import OffPolicy
from dreamloom.agents.algorithms.ppo import Ppo
from dreamloom.agents.policies.actor_critic import ActorCritic
from dreamloom.agents.policies.flow import FlowPolicy
from dreamloom.agents.policies.soft_actor_critic import SoftActorCritic
from dreamloom.config.schema import Config
from dreamloom.config.targets import Targets, find_class
from dreamloom.language.modules import KvWeaver, PlainLora, SoftPrompt, Trigger, Weaver
from dreamloom.language.tasks.base import DynamicTask, StaticTask
from dreamloom.language.tasks.games import TextArena
from dreamloom.language.tasks.gym import GymDialogue
from dreamloom.language.tasks.search import Search
from dreamloom.language.tasks.static import Gsm8k, ReasoningGym, Table
from dreamloom.models.joint.model import JointWorldModel
from dreamloom.models.latent.autoencoder import SmallAutoencoder
from dreamloom.models.latent.model import MlpWorldModel
from dreamloom.models.objects.autoencoder import ObjectAutoencoder
from dreamloom.models.objects.model import ObjectWorldModel
from dreamloom.models.rae.autoencoder import RepresentationAutoencoder
from dreamloom.models.rae.ddt import DecoupledTransformer
from dreamloom.models.rae.transformer import FlowTransformer
from dreamloom.models.rae.vae import PretrainedVae
from dreamloom.models.screen.autoencoder import ScreenAutoencoder
from dreamloom.models.screen.model import ScreenWorldModel
from dreamloom.models.screen.policy import SpriteActorCritic
from dreamloom.models.video.model import VideoTransformer
from dreamloom.models.warp.model import WarpWorldModel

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


def find_algorithm(config: Config) -> type[Algorithm]:
    name = config.agent.algorithm or ("model_free" if config.agent.model_free else "imagination")
    return find_class(name, "agent.algorithm", ALGORITHMS, (Algorithm,))
