"""The built-in classes by their names in a config. A new model or algorithm takes one line here.

Classes are imported on first use, so a run loads only its own family of models.
"""

from typing import Any

from dreamloom.config.schema import Config
from dreamloom.config.targets import Targets

AUTOENCODERS = Targets(
    "stage_1",
    {
        "screen": "dreamloom.models.screen.autoencoder:ScreenAutoencoder",
        "objects": "dreamloom.models.objects.autoencoder:ObjectAutoencoder",
        "small": "dreamloom.models.latent.autoencoder:SmallAutoencoder",
        "rae": "dreamloom.models.rae.autoencoder:RepresentationAutoencoder",
    },
    offered=("spec", "image_size"),
)
WORLD_MODELS = Targets(
    "stage_2",
    {
        "joint": "dreamloom.models.joint.model:JointWorldModel",
        "screen": "dreamloom.models.screen.model:ScreenWorldModel",
        "objects": "dreamloom.models.objects.model:ObjectWorldModel",
        "mlp": "dreamloom.models.latent.model:MlpWorldModel",
        "video_transformer": "dreamloom.models.video.model:VideoTransformer",
        "warp": "dreamloom.models.warp.model:WarpWorldModel",
        "diamond": "dreamloom.models.diamond.model:DiamondWorldModel",
        "rssm": "dreamloom.models.rssm.model:Rssm",
    },
    offered=("spec", "latent_shape", "layout", "flow", "denoising_steps", "text_width", "text_dropout"),
)
POLICIES = Targets(
    "policy",
    {
        "actor_critic": "dreamloom.agents.policies.actor_critic:ActorCritic",
        "sprites": "dreamloom.models.screen.policy:SpriteActorCritic",
        "soft_actor_critic": "dreamloom.agents.policies.soft_actor_critic:SoftActorCritic",
        "flow": "dreamloom.agents.policies.flow:FlowPolicy",
        "visuomotor": "dreamloom.agents.policies.visuomotor:VisuomotorPolicy",
        "diamond": "dreamloom.models.diamond.policy:DiamondActorCritic",
        "dreamer": "dreamloom.models.rssm.policy:DreamerActorCritic",
    },
    offered=("spec", "latent_shape", "objects", "policy_stack", "text_width"),
)
ALGORITHMS = Targets(
    "agent",
    {
        "imagination": "dreamloom.agents.algorithms.actor_critic:Imagination",
        "model_free": "dreamloom.agents.algorithms.actor_critic:ModelFree",
        "off_policy": "dreamloom.agents.algorithms.off_policy:OffPolicy",
        "ppo": "dreamloom.agents.algorithms.ppo:Ppo",
        "cloning": "dreamloom.agents.algorithms.cloning:Cloning",
        "dreamer": "dreamloom.agents.algorithms.dreamer:Dreamer",
    },
    offered=("config", "agent", "replay", "collector", "ctx"),
    bases=("dreamloom:Algorithm",),
    keys=("agent.algorithm", "agent"),
)
# The recipe that opens another project's file of an agent's weights, by the name of a tensor that only such files have.
RELEASED_AGENTS = {"denoiser.inner_model.conv_in.weight": "diamond"}
IMAGE_AUTOENCODERS = Targets(
    "stage_1",
    {"rae": AUTOENCODERS.builtin["rae"], "vae": "dreamloom.models.rae.vae:PretrainedVae"},
    AUTOENCODERS.offered,
)
GENERATORS = Targets(
    "stage_2",
    {
        "transformer": "dreamloom.models.rae.transformer:FlowTransformer",
        "ddt": "dreamloom.models.rae.ddt:DecoupledTransformer",
    },
    offered=("grid", "latent_shape", "flow", "condition", "repa"),
)
WEAVERS = Targets(
    "weaver",
    {
        "kv_weaver": "dreamloom.language.modules:KvWeaver",
        "weaver": "dreamloom.language.modules:Weaver",
        "soft_prompt": "dreamloom.language.modules:SoftPrompt",
        "lora": "dreamloom.language.modules:PlainLora",
    },
    offered=("reasoner",),
)
TRIGGERS = Targets("trigger", {"trigger": "dreamloom.language.modules:Trigger"}, offered=("reasoner",))
TASKS = Targets(
    "task",
    {
        "reasoning_gym": "dreamloom.language.tasks.static:ReasoningGym",
        "table": "dreamloom.language.tasks.static:Table",
        "gsm8k": "dreamloom.language.tasks.static:Gsm8k",
        "search": "dreamloom.language.tasks.dynamic:Search",
        "textarena": "dreamloom.language.tasks.dynamic:TextArena",
        "gymnasium": "dreamloom.language.tasks.dynamic:GymDialogue",
    },
    offered=("dataset", "drop_overlap", "make_env"),
    bases=("dreamloom:StaticTask", "dreamloom:DynamicTask"),
)
_ALL = (AUTOENCODERS, WORLD_MODELS, POLICIES, ALGORITHMS, IMAGE_AUTOENCODERS, GENERATORS, WEAVERS, TRIGGERS, TASKS)


def builtin(section: str) -> dict[str, str]:
    """Return the paths of a section's built-in targets, over all recipes."""
    return {name: path for each in _ALL if each.section == section for name, path in each.builtin.items()}


def class_of(config: Config, section: str) -> Any:
    """Return the class that a section's `target` names."""
    own = [each for each in _ALL if each.section == section]
    return next((each for each in own if getattr(config, section).target in each.builtin), own[0]).find(config)
