"""The autoencoder `screen`."""

import functools
import logging
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from dreamloom.config.typed import Bounds, Limit
from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation, without_padding
from dreamloom.core.spec import Spec
from dreamloom.core.threads import map_slices
from dreamloom.models.flat_screens import ADVICE, Arrays, frame_bytes, only_camera, require_flat
from dreamloom.models.screen.latent import BASE, MAX_SPRITES, SHAPE_DIGITS, ScreenLatent, ScreenLayout
from dreamloom.models.screen.prototypes import Codebook, draw_sprites
from dreamloom.models.screen.segmenter import CODES, RegionCounts, Separation, separate

logger = logging.getLogger(__name__)

CODEBOOK_FRAMES = 800  # the most frames that one fit searches for new prototypes
DRAWN_FRAMES = 16  # at a time, since drawing a frame takes ten times its size in copies


class ScreenAutoencoder(nn.Module):
    """Separates one flat-colour camera into sprites and scenery. `fit` counts which regions move, without gradients.

    Args:
        slots: The most sprites in a frame. Any others stay in the scenery.
    """

    latent_format, traceable = "screen", False
    stored_pictures = "sprites cut from frames"

    def __init__(self, spec: Spec, slots: Annotated[int, Bounds("at least 1", 1), Limit(MAX_SPRITES)] = 24) -> None:
        super().__init__()
        self.key = only_camera(spec, "screen")
        self.frame_shape = spec.observations[self.key].shape
        self.screen = ScreenLayout.of(self.frame_shape[0], self.frame_shape[1], slots)
        self.latent_shape, self.compact_shape = self.screen.shape, self.screen.compact_shape
        self.statistics, self.looks = Arrays(RegionCounts.empty()), Arrays(Codebook.empty())

    def fit(self, clips: Observation) -> None:
        """Add the counts of clips [B, T, ...] to those of earlier fits, and extend the codebook."""
        videos, codebook = _as_rgb(without_padding(clips, self.key)), self.looks.get()
        frames = videos.reshape(-1, *videos.shape[2:])
        require_flat(frames, "screen")
        self.statistics.get().add(videos)
        sample = np.ascontiguousarray(frames[:: -(-len(frames) // CODEBOOK_FRAMES)])
        codebook.extend(self._separate(sample, full=True))
        if not codebook.used:
            logger.warning("Nothing on the screen was seen to move, so the agent is nearly blind. %s", ADVICE)

    def encode(self, observation: Observation) -> Tensor:
        return self._encode(observation, full=True)

    def encode_compact(self, observation: Observation) -> Tensor:
        """Return the latent's first rows, which are all that a policy needs."""
        return self._encode(observation, full=False)

    def decode(self, latents: Tensor) -> Observation:
        return {self.key: torch.cat([self._draw(part) for part in latents.split(DRAWN_FRAMES)]).to(latents.device)}

    def _draw(self, latents: Tensor) -> Tensor:
        sprites, _, scenery, sheet = self.screen.split(latents.detach().float().nan_to_num().int().cpu())
        if scenery is None or sheet is None:
            raise UserError("These latents are compact, and have no pixels to draw. Use those of `encode`.")
        canvas, codebook = scenery.numpy() & (CODES - 1), self.looks.get()
        for frame, rows, own in zip(canvas, sprites.contiguous().numpy(), sheet.contiguous().numpy(), strict=True):
            draw_sprites(frame, rows, own, codebook)
        height, width, channels = self.frame_shape
        frames = _rgb_of_codes().take(canvas[:, :height, :width], 0)[..., : 3 if channels >= 3 else 1]
        if missing := channels - frames.shape[3]:
            frames = np.pad(frames, ((0, 0), (0, 0), (0, 0), (0, missing)), constant_values=255)
        return torch.from_numpy(frames)

    def _encode(self, observation: Observation, full: bool) -> Tensor:
        frames = without_padding(observation, self.key)
        separated = self._separate(_as_rgb(frames), full)
        rows = self.looks.get().encode(separated)
        parts = (rows, separated.cells, *([separated.scenery, separated.sheet] if full else []))
        return to_device(self.screen.join(ScreenLatent(*map(torch.from_numpy, parts))), frames.device)

    def _separate(self, frames: np.ndarray, full: bool) -> Separation:
        sprites, planes = (len(frames), self.screen.slots), (full * len(frames), *self.screen.plane)
        separated = Separation(
            np.zeros((*sprites, 2), np.int32),
            np.zeros((*sprites, SHAPE_DIGITS), np.uint8),
            *(np.zeros(shape, np.float32) for shape in ((len(frames), *self.screen[1:]), planes, planes)),
        )
        counts = self.statistics.get()
        map_slices(lambda rows: separate(frames[rows], counts, Separation(*(x[rows] for x in separated))), len(frames))
        return separated


@functools.cache
def _rgb_of_codes() -> np.ndarray:
    digits = np.stack([np.arange(CODES) // BASE**place % BASE for place in range(3)], 1)
    return np.round(digits * 255 / (BASE - 1)).astype(np.uint8)


def _as_rgb(frames: Tensor) -> np.ndarray:
    """Return contiguous bytes. Numba would compile again for any other layout."""
    pixels = frame_bytes(frames)
    pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1].repeat(3, -1)
    return np.require(pixels, requirements=["C", "W"])
