"""The autoencoder `objects`."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from dreamloom.config.typed import Parts
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import Observation, without_padding
from dreamloom.core.spec import Spec
from dreamloom.models.flat_screens import ADVICE, Arrays, frame_bytes, only_camera, require_flat
from dreamloom.models.objects import painting
from dreamloom.models.objects.blobs import CODES, COLOURS, Blobs, Segmenter
from dreamloom.models.objects.latent import CENTROID, CHANNELS, POSITION, POSITION_UNIT, SIZE, SIZE_UNIT, ObjectStack
from dreamloom.models.objects.painting import CELLS, PROTOTYPES, SCENERIES, SIDE, SpriteAtlas
from dreamloom.models.objects.slots import EDGES, Slots

logger = logging.getLogger(__name__)


class ObjectAutoencoder(nn.Module):
    """Encodes one flat-colour camera at full size as object slots. `fit` uses no gradients and takes about a second.

    Args:
        slots: The most objects that are tracked.
    """

    latent_format, traceable, policy_stack = "objects", False, ObjectStack
    stored_pictures = "backgrounds and sprites cut from frames"

    def __init__(self, spec: Spec, slots: Parts = 16) -> None:
        super().__init__()
        self.key, self.count, self.latent_shape = only_camera(spec, "objects"), slots, (slots + 1, CHANNELS)
        height, width, channels = spec.observations[self.key].shape
        self.screen = (height, width)
        zeros, byte, real = np.zeros, np.uint8, np.float32
        self.segmenter = Arrays(
            Segmenter(zeros((height, width, channels), byte), zeros(CODES, byte), np.eye(COLOURS, dtype=bool))
        )
        self.slots = Arrays(
            Slots(zeros((slots + 1, EDGES[-1]), real), zeros(slots + 1, int), zeros(slots, int), zeros(slots, int))
        )
        pictures = (zeros((COLOURS, channels), byte), zeros((SCENERIES, height, width), byte))
        looks = (zeros((slots, PROTOTYPES, SIDE, SIDE), byte), zeros((slots, PROTOTYPES, 4), real))
        self.album = Arrays(SpriteAtlas(*pictures, zeros((SCENERIES, CELLS**2), real), *looks))

    def fit(self, clips: Observation) -> None:
        """Fit the segmenter to clips [B, T, ...]. On a refit, known objects keep their slots."""
        values = without_padding(clips, self.key)
        frames = frame_bytes(values.flatten(0, 1))
        require_flat(frames, "objects")
        segmenter = Segmenter.fit(frames)
        blobs, runs = segmenter.segment(frames)
        slots = Slots.fit(blobs, segmenter.joins, values.shape[0], values.shape[1], self.screen, self.count)
        if not slots.kinds.any():
            logger.warning("Nothing on the screen was seen to move, so the agent is blind. %s", ADVICE)
        elif self.slots.get().kinds.any():
            old = np.concatenate([self._encode_frames(part) for part in np.array_split(frames, len(values))])
            new = self._slot_rows(blobs, slots.fill(blobs, len(frames), self.screen))
            near = np.abs(old[:, :-1, None, POSITION] - new[:, None, :, POSITION]).max(-1) < 2 / POSITION_UNIT
            slots = slots.aligned((near * old[:, :-1, None, 0] * new[:, None, :, 0]).sum(0))
        self.segmenter.set(segmenter)
        self.slots.set(slots)
        self.album.set(SpriteAtlas.fit(frames, segmenter, blobs, runs, slots.fill(blobs, len(frames), self.screen)))

    def encode(self, observation: Observation) -> Tensor:
        frames = without_padding(observation, self.key)
        return to_device(torch.from_numpy(self._encode_frames(frame_bytes(frames))), frames.device)

    def decode(self, latents: Tensor) -> Observation:
        rows = latents.float().nan_to_num().numpy(force=True)
        scenery, rows = rows[:, -1, 1].round().astype(int), rows[:, :-1]
        centres = rows[..., POSITION] * POSITION_UNIT + np.array(self.screen) / 2
        shapes = np.concatenate([rows[..., SIZE] * SIZE_UNIT, rows[..., CENTROID]], -1)
        frames = self.album.get().paint(scenery, rows[..., 0] > 0.5, centres, shapes)
        return {self.key: torch.from_numpy(frames).to(latents.device)}

    def _encode_frames(self, frames: np.ndarray) -> np.ndarray:
        blobs, runs = self.segmenter.get().segment(frames)
        assigned = self.slots.get().fill(blobs, len(frames), self.screen)
        rows = np.pad(self._slot_rows(blobs, assigned), ((0, 0), (0, 1), (0, 0)))
        rows[:, -1, 1] = self.album.get().nearest_scenery(painting.scenery_histograms(runs, assigned, self.screen))
        return rows

    def _slot_rows(self, blobs: Blobs, assigned: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(blobs.frame) + 1, CHANNELS), np.float32)  # The last row is zero, for index −1.
        rows[:-1, 0], rows[:-1, POSITION] = 1, (blobs.centre - np.array(self.screen) / 2) / POSITION_UNIT
        rows[:-1, 3:] = painting.blob_shapes(blobs) / (SIZE_UNIT, SIZE_UNIT, 1, 1)
        return rows[assigned]
