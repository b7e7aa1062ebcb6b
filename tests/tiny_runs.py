"""Settings for the shortest run of each recipe, and of each kind of agent, that passes through all its stages."""

import numpy as np
from clips import bar, recording_settings, warp_settings, write_robots, write_trajectory
from helpers import TINY, TINY_DREAMER, TINY_JOINT
from pictures import GENERATOR, write_squares, write_text_encoder
from talking import language_settings

from dreamloom.agents.collector import Collector
from dreamloom.training.learner import Learner

AGENT = {
    "env.steps": 48,
    "env.num_envs": 4,
    "env.action_repeat": 1,
    "agent.warmup_steps": 40,
    "agent.round_steps": 8,
    "agent.refit_rounds": [],
    "agent.world_model_updates": 2,
    "agent.policy_updates": 2,
    "agent.horizon": 2,
    "stage_2.params.width": 16,
    "policy.params.width": 16,
    "training.batch_size": 8,
    "eval.episodes": 1,
    "eval.noop_episodes": 1,
    "eval.max_episode_steps": 5,
    "eval.heldout_steps": 16,
    "eval.horizon": 2,
}
SCREEN = AGENT | {
    "env.id": "toys:Catch-v0",
    "stage_1.params.slots": 4,
    "agent.pool_size": 16,
    "stage_2.training.batch_size": 8,
    "policy.training.batch_size": 8,
}
PLANNER = {"planner": {"samples": 4, "elites": 2, "horizon": 2, "iterations": 1}}
NAMES = (
    *("atari", "objects", "pixels", "control", "joint", "joint pixels", "dreamer", "dreamer mixed"),
    *("warp", "clone", "video", "navigation", "rae", "generate", "memory"),
)

# The number of CUDA graphs in a run, and the settings with which each is replayed. Some have graphs by default.
UPDATES, ASKED = {"agent.world_model_updates": 5, "agent.policy_updates": 5}, {"training.cuda_graphs": True}
GRAPHED = {
    "dreamer": (2, {}),
    "dreamer mixed": (2, {}),
    "joint": (3, UPDATES | {"env.steps": 80}),
    "joint pixels": (3, UPDATES | {"env.steps": 80}),
    "clone": (1, {"agent.policy_updates": 5}),
    "objects": (2, UPDATES | ASKED),
    "control": (2, UPDATES | ASKED),
    "video": (1, {"agent.world_model_updates": 5} | ASKED),
    "generate": (1, {"training.epochs": 3} | ASKED),
}


def tiny_run(name, folder, tiny, language_model):
    """The recipe and its overrides. Any data is written into `folder`."""
    encoder = tiny["stage_1.params.encoder_name"]
    short = {"agent": {"autoencoder_updates": 1, "world_model_updates": 2}, "sampler.num_steps": 1} | PLANNER
    short["training"] = {"epochs": 1, "batch_size": 2}
    short["eval"] = {"windows": 2, "horizon": 2, "long_horizon": 2, "goals": 1}
    match name:
        case "atari":
            return "atari", SCREEN
        case "objects":
            return "atari-objects", AGENT | {"env.id": "toys:Catch-v0"}
        case "pixels":
            return "atari-objects", TINY | AGENT | {
                "agent.autoencoder_updates": 1,
                "policy.params.input": "pixels",
                "training.image_size": 16,
            }
        case "control":
            extras = {"policy.params.core": "lstm", "stage_2.params.ensemble": 2, "agent.uncertainty_penalty": 0.3}
            return "control-imagination", AGENT | PLANNER | extras | {
                "env.id": "toys:Slider-v0",
                "sampler.num_steps": 1,
            }
        case "joint" | "joint pixels":
            settings = {key: value for key, value in TINY_JOINT.items() if key != "training.device"}
            return "control", settings | ({"env.id": "toys:Dot-v0"} if name == "joint pixels" else {})
        case "dreamer" | "dreamer mixed":
            settings = {key: value for key, value in TINY_DREAMER.items() if key != "training.device"}
            return "dreamer", settings | ({"env.id": "toys:EveryKind-v0"} if name == "dreamer mixed" else {})
        case "warp":
            return "video", warp_settings(write_robots(folder, episodes=4, length=7), encoder) | {"training.epochs": 1}
        case "clone":
            settings = {"training.epochs": 1, "agent.policy_updates": 2, "policy.params.width": 16}
            return name, warp_settings(write_robots(folder, episodes=4, length=7), encoder) | settings
        case "video":
            return "video-transformer", recording_settings(
                str(write_robots(folder, episodes=4, length=7)), encoder
            ) | short
        case "navigation":
            for number in range(3):
                places = np.linspace(number, 10, 9)
                poses = np.stack([0 * places, places, np.full(9, np.pi / 2)], 1)
                write_trajectory(folder / str(number), poses, [bar(place / 10, (16, 32)) for place in places])
            lengths = {"dataset.params": {"context_size": 2, "len_traj_pred": 2}}
            return name, recording_settings(str(folder), encoder) | short | lengths
        case "rae":  # All losses start at once, and the encoder must resize 20 pixels.
            losses = {"disc_weight": 0.5, "lpips_start": 0, "disc_upd_start": 0, "disc_start": 0}
            return name, tiny | {"training.epochs": 1, "gan.loss": losses, "training.image_size": 20}
        case "generate":
            captions = {
                "dataset.data_dir": str(write_squares(folder / "squares", captions=True)),
                "conditioning": {"type": "text", "text_encoder": {"model_name": write_text_encoder(folder / "text")}},
                "guidance.cfg.scale": 2.0,
            }
            return name, tiny | GENERATOR | captions | {"training.epochs": 1}
        case "memory":
            updates = {f"memory.{stage}_updates": 1 for stage in ("supervised", "grpo", "trigger")}
            sizes = {"reasoner.max_new_tokens": 3, "grpo.group_size": 2, "eval.num_samples": 2}
            return name, language_settings(language_model) | updates | sizes


def watch_steps(monkeypatch, events):
    """For each objective's last update, and for the agent's last real step, what it added to the list `events`."""
    added = {}

    def watch(cls, method, name):
        original = getattr(cls, method)

        def watched(self, *arguments):
            before = len(events)
            original(self, *arguments)
            added[name(self)] = events[before:]

        monkeypatch.setattr(cls, method, watched)

    watch(Learner, "update", lambda learner: learner.objective.name)
    watch(Collector, "act", lambda collector: "step")
    return added


# A step reads the action and the latent, and the object encoder also the frame. transformers checks a text's mask.
# Generating text reads every token, so the recipe memory has no limit.
MOST_WAITS = {("atari", "step"): 3, ("pixels", "step"): 2, ("control", "step"): 2, ("generate", "generator"): 2}
MOST_WAITS |= {("atari", "world_model"): 2}  # The scenery model chooses frames, which are then encoded on the CPU.
MOST_WAITS |= {("objects", "step"): 3, ("joint", "step"): 1, ("joint pixels", "step"): 1}
MOST_WAITS |= {("dreamer", "step"): 1, ("dreamer mixed", "step"): 1}


def too_many_waits(name, waits):
    """Those of `watch_steps` that wait for the device more often than they must, which for an update is never."""
    assert waits
    return {
        key: found for key, found in waits.items() if name != "memory" and len(found) > MOST_WAITS.get((name, key), 0)
    }
