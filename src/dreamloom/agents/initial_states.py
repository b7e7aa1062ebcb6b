"""Where the learned simulator's episodes begin: at stored first frames, or at observations that the user gives."""

import math
import statistics
import zipfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dreamloom.agents.agent import Agent
from dreamloom.agents.context import RunContext
from dreamloom.agents.controller import as_batch
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Batch, Observation, State
from dreamloom.core.seeds import seeded
from dreamloom.data.navigation import NavigationReplayBuffer
from dreamloom.data.replay import ReplayBuffer
from dreamloom.datasets.images.decode import CorruptError, decode_picture
from dreamloom.report.summary import is_known_simulator

MAX_STATES, MAX_VALUES, REAL_RESETS = 1000, 2**19, 16
# The parts of a scene that say which cameras, actions and rewards there are, and how the cameras are calibrated.
SETUP = ("real", "rays", "acted", "rewarded")


@dataclass
class InitialStates:
    """The first frames of the newest episodes that have the most cameras and actions. Fields are stored by name."""

    latents: Tensor  # [B, N, C]
    scene: State
    longest: int  # steps of the longest episode
    fps: float | None
    usual_move: tuple[Tensor, Tensor] | None  # in navigation, the planner's prior
    observations: Observation | None = None  # in place of latents, for a model that trains its own encoder
    rewarded: bool | None = None  # whether any episode has rewards; None if an export does not say

    @classmethod
    def of(cls, replay: ReplayBuffer, agent: Agent) -> "InitialStates":
        fields = [field.shape for field in agent.spec.observations.values()]
        size = sum(map(math.prod, fields if agent.autoencoder is None else [agent.autoencoder.latent_shape]))
        count = min(max(MAX_VALUES // size, 1), MAX_STATES)
        batch = replay.batch_at(replay.most_complete_first_rows()[-count:], 1)
        rates = [metadata["fps"] for metadata in replay.store.all_metadata() if metadata.get("fps")]
        return cls(
            batch.latents[:, 0],
            batch.scene,
            int(replay.episode_step.max()),
            statistics.median(rates) if rates else None,
            replay.usual_move() if isinstance(replay, NavigationReplayBuffer) else None,
            batch.observations and {key: value[:, 0] for key, value in batch.observations.items()},
            any(metadata.get("rewarded", True) for metadata in replay.store.all_metadata()),
        )

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "InitialStates":
        return cls(**tree_map_only(Tensor, lambda value: value.to(device), state))

    def without_frames(self) -> "InitialStates":
        """Return a copy with no frames, states or texts. It keeps one scene's setup, for a start that a user gives."""
        scene = {
            name: value[:1] if name in SETUP else torch.zeros_like(value[:1]) for name, value in self.scene.items()
        }
        return replace(self, latents=self.latents[:0].clone(), scene=scene, observations=None)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "observations" or value}

    def batch(self, chosen: Tensor, length: int, action_width: int) -> Batch:
        """Return the chosen frames as contexts of `length` frames, with all but the last masked."""

        def repeated(value: Tensor) -> Tensor:
            return value[chosen, None].expand(-1, length, *value.shape[1:])

        mask = (torch.arange(length, device=self.latents.device) == length - 1).expand(len(chosen), -1)
        actions = self.latents.new_zeros(len(chosen), length - 1, action_width)
        scene = {name: value[chosen] for name, value in self.scene.items()}
        observations = self.observations and {key: repeated(value) for key, value in self.observations.items()}
        return Batch.context(repeated(self.latents), actions, mask, scene)._replace(observations=observations)


def given_starts(ctx: RunContext) -> Observation:
    """Return the observations that `eval.start` names. A real environment may be a robot, so none is reset unasked."""
    start, env = ctx.config.eval.start, ctx.config.env
    if start and start != "real":
        try:
            return _read_start(Path(start).expanduser(), ctx)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile, CorruptError, UserError) as error:
            raise UserError(f"eval.start={start} cannot be used: {error}") from None
    if not (env.id and (start or is_known_simulator(env))):
        real = f"eval.start=real, which resets the real environment {REAL_RESETS} times; " * bool(env.id)
        raise UserError(
            f"{ctx.path} has no starting frames. Give its simulator one of these: eval.start=FILE, a picture or an "
            f".npz with the fields {', '.join(ctx.spec.observations)} (for 'score', --start FILE); {real}"
            "env.reset(options={'observation': ...}). Or export the run again with --starting-frames."
        )
    with seeded(0), closing(ctx.make_env()) as real_env:
        starts = [real_env.reset(seed) for seed in range(REAL_RESETS)]
    return {key: torch.cat([each[key][:1] for each in starts]).to(ctx.device) for key in starts[0]}


def _read_start(file: Path, ctx: RunContext) -> Observation:
    """Read an .npz with an array for each field, or a picture, which is resized and cropped to the camera's size."""
    (key, field), *others = ctx.spec.observations.items()
    if file.suffix.lower() == ".npz":
        return as_batch(dict(np.load(file)), ctx.spaces, ctx.device)
    if others or field.kind != "image" or field.shape[2] not in (1, 3):
        raise UserError(f"the model needs an .npz with the fields {ctx.spec.describe()}.")
    picture = torch.tensor(decode_picture(file.read_bytes(), field.shape[:2]), device=ctx.device)[None]
    return {key: (picture if field.shape[2] == 3 else picture.float().mean(3, keepdim=True)).to(field.dtype)}
