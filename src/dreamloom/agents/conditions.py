"""Per-episode conditions: which cameras and actions an episode has, its camera rays, and its instruction."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError
from dreamloom.data.collate import collate
from dreamloom.data.replay import ReplayBuffer
from dreamloom.models.fields import LatentLayout
from dreamloom.nn.pretrained.hub import TextEncoder

CACHE_SIZE = 4096  # episodes, and texts


def plucker_rays(intrinsics: Tensor, camera_to_world: Tensor, pixels: Tensor) -> Tensor:
    """Return (d, o × d) with d = normalise(R K⁻¹ p), for pixels [P, 2] given as x and y."""
    rotation, origin = camera_to_world[:3, :3], camera_to_world[:3, 3]
    directions = F.normalize(F.pad(pixels, (0, 1), value=1) @ (rotation @ intrinsics.inverse()).T, dim=1)
    return torch.cat([directions, origin.expand_as(directions).cross(directions, 1)], 1)


def token_rays(layout: LatentLayout, calibration: dict[str, Any]) -> Tensor:
    """Return the Plücker ray [M, 6] through the centre of each token's cell, or zero without calibration.

    The grid lies over the padded frame. Padding is at the bottom and the right, so the intrinsics hold for it.
    """
    tokens = layout.tokens()
    rays = torch.zeros(len(tokens), 6)
    for key in calibration.keys() & layout.parts.keys():
        own = [index for index, token in enumerate(tokens) if token.key == key]
        cell_size = torch.tensor(layout.spec.observations[key].shape[:2]) / torch.tensor(layout.parts[key].grid)
        pixels = (torch.tensor([tokens[index].cell for index in own]) + 0.5) * cell_size - 0.5
        matrices = (torch.tensor(calibration[key][name]).float() for name in ("intrinsics", "camera_to_world"))
        rays[own] = plucker_rays(next(matrices), next(matrices), pixels.flip(1))
    return rays


class EpisodeConditions:
    """Returns `Batch.scene` for episode numbers. `text` replaces every episode's instruction.

    With a `layout`, `real` masks the latent. Without one it has an entry for each field, and there are no `rays`.
    """

    def __init__(self, layout: LatentLayout | None, text_encoder: TextEncoder | None, text: str | None = None) -> None:
        self.layout, self.text_encoder, self.text = layout, text_encoder, text
        self._scene = functools.lru_cache(CACHE_SIZE)(self._read)
        self._embedded = functools.lru_cache(CACHE_SIZE)(self._embed)

    def __call__(self, replay: ReplayBuffer, episodes: np.ndarray) -> dict[str, Tensor]:
        samples = [self._scene(replay, number) for number in episodes.tolist()]
        return {name: to_device(value, replay.device) for name, value in collate(samples, strict=True).items()}

    def _read(self, replay: ReplayBuffer, number: int) -> dict[str, Tensor]:
        metadata = replay.store.metadata(number)
        if self.layout is None:
            shapes = replay.store.field_shapes(number)
            seen = {"real": torch.tensor([key in shapes for key in replay.spec.observations])}
        else:
            real = self.layout.real(replay.observations(replay.first_rows[[number]]))[0]
            seen = {"real": real, "rays": token_rays(self.layout, metadata.get("calibration", {}))}
        return seen | {
            "acted": torch.from_numpy(replay.known_actions(number)),
            "rewarded": torch.tensor(metadata.get("rewarded", True)),
            "text": self._embedded(metadata.get("text", "") if self.text is None else self.text, replay.device),
        }

    def _embed(self, text: str, device: torch.device) -> Tensor:
        return torch.zeros(0) if self.text_encoder is None else embed(self.text_encoder, text, device).cpu()


def embed(encoder: TextEncoder, text: str, device: torch.device) -> Tensor:
    """Return the layer-normed mean of the instruction's token embeddings, or zero without an instruction."""
    hidden, mask = encoder([text], device)
    mean = hidden[0].where(mask[0, :, None], 0).sum(0) / mask[0].sum().clamp(min=1)
    return F.layer_norm(mean, mean.shape) * bool(text)


def reads_text(agent: Agent) -> bool:
    """Whether the agent's actions depend on an instruction."""
    return agent.text_encoder is not None and bool(agent.planner or getattr(agent.policy, "text_width", 0))


def with_text(agent: Agent, text: str | Sequence[str], rows: int = 1) -> Agent:
    """Return the agent with one instruction for all episodes that it begins, or with one for each of `rows`."""
    texts = [text] if isinstance(text, str) else text
    if not (isinstance(texts, Sequence) and len(texts) in (1, rows) and all(isinstance(each, str) for each in texts)):
        raise UserError(f"text must be a str{f', or a list of {rows}' * (rows > 1)}, but is {text!r}.")
    if agent.text_encoder is None:
        raise UserError("This run was trained without instructions, or with only one, so it takes no text.")
    embedded = {each: embed(agent.text_encoder, " ".join(each.split()), agent.device) for each in set(texts)}
    return dataclasses.replace(agent, scene=agent.scene | {"text": torch.stack([embedded[each] for each in texts])})
