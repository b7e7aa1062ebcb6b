"""Another project's file of an Atari agent's weights, opened as a run without training."""

import functools
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from dreamloom.agents.initial_states import InitialStates
from dreamloom.agents.models import build_agent, resolve_models
from dreamloom.agents.run import AgentRun
from dreamloom.config.layers import Layer
from dreamloom.config.registry import RELEASED_AGENTS
from dreamloom.config.resolve import ConfigLayers
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import seeded
from dreamloom.core.weights import read_weights
from dreamloom.envs.atari import find_rom
from dreamloom.envs.real import make_real_env
from dreamloom.envs.single import Factory


def released_config(file: Path) -> Config:
    """Return the config of the recipe that opens the file. `env.id` is the game that its name gives, or else empty."""
    weights = read_weights(file, str(file))
    recipe = next((recipe for name, recipe in RELEASED_AGENTS.items() if name in weights), None)
    if recipe is None:
        raise UserError(
            f"{file} is not a released agent for the recipe {' or '.join(RELEASED_AGENTS.values())}. "
            "To open a run, give the folder that 'dreamloom train' wrote."
        )
    named: Layer = {"env": {"id": file.stem if find_rom(file.stem) else ""}}
    named |= {section: {"ckpt": str(file)} for section in ("stage_2", "policy")}
    config = ConfigLayers({"recipe": recipe}, named, traits=("with_atari", "with_rewards")).resolve()
    resolve_models(config)
    return config


class ReleasedRun(AgentRun):
    """Like an export without starting frames: it has no episodes, so its simulator starts from the real game's."""

    def __init__(self, file: Path, config: Config, factory: Factory | None = None) -> None:
        if not config.env.id:
            raise UserError(f"The name of {file} is not an Atari game's. Name the game, as in env.id=Boxing.")
        if config.eval.eval_model:
            raise UserError(f"{file} holds one set of weights. Drop eval.eval_model.")
        self._factory = factory
        super().__init__(file, config, factory)

    def read_checkpoint(self) -> dict[str, Any]:
        return self._state

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        config, cpu = self.config, torch.device("cpu")
        with seeded(0), closing(make_real_env(config, 1, self._factory)) as env:
            spec = env.spaces.spec
            modules: dict[str, Any] = build_agent(config, spec, cpu).modules
        weights = read_weights(self.path, str(self.path))
        for module in modules.values():
            module.load_ckpt(weights, str(self.path))
        starts = InitialStates(torch.zeros(0, 0, 0), {}, config.eval.max_episode_steps, None, None, rewarded=True)
        state = {"spec": spec.to_json(), "starts": starts.state_dict(), "env_steps": 0, "seconds": 0.0}
        return state | {name: {"ema": module.state_dict(), "updates": 0} for name, module in modules.items()}
