"""The autoencoder `small`, which concatenates all fields of an observation into one token."""

import torch
from torch import Tensor, nn

from dreamloom.config.typed import Fraction, Length, Parts, Weight
from dreamloom.core.interfaces import Metrics, Observation, real_key, without_padding
from dreamloom.core.spec import Field, Spec
from dreamloom.models.fields import FieldCodec, FieldSlice, LatentLayout
from dreamloom.nn.pixels import resized
from dreamloom.nn.sprites import CELL, SpriteCodec


class SpriteCamera(nn.Module):
    """A sprite codec for one camera. It runs at `image_size` or below, and decodes to the camera's own size."""

    stored_pictures = "each camera's median frame"

    def __init__(self, field: Field, image_size: int, sprites: int, code: int, sprite_size: float) -> None:
        super().__init__()
        self.field = field
        shrink = min(image_size / max(field.shape[:2]), 1)
        self.sides = height, width = [CELL * max(round(side * shrink / CELL), 2) for side in field.shape[:2]]
        side = 2 * max(round(sprite_size * max(height, width) / 2), 1)
        self.codec = SpriteCodec((height, width, field.shape[2]), sprites, code, side)
        self.size = self.codec.size
        self.background = nn.Buffer(torch.zeros(self.codec.shape))
        self.scale = nn.Buffer(torch.tensor(64.0))

    def calibrate(self, frames: Tensor, real: Tensor | None) -> None:
        """Estimate the background as the per-pixel median, which unlike the mean has no trace of moving objects."""
        images = torch.cat([resized(part.float(), self.sides) for part in frames.split(64)])
        if real is not None:
            images = images.where(self.weights(real) > 0, torch.nan)
        self.background.copy_(images.cpu().nanmedian(0).values.nan_to_num())
        deviation = (images - self.background).square().nanmean().sqrt().nan_to_num()
        self.scale.copy_(deviation if self.field.fractional and deviation > 1e-3 else deviation.clamp(min=1))

    def weights(self, real: Tensor) -> Tensor:
        """Resize the padding mask to the codec's size: 1 where no padding contributes to a pixel, else 0."""
        return (resized(real.float(), self.sides) > 0.999).float()

    def standardise(self, frames: Tensor, real: Tensor | None) -> Tensor:
        """Subtract the background and divide by the scale. Padding becomes 0, like the background."""
        images = (resized(frames.float(), self.sides) - self.background).div_(self.scale)
        return images if real is None else images * self.weights(real)

    def encode(self, frames: Tensor, real: Tensor | None) -> Tensor:
        return self.codec.encode(self.standardise(frames, real))[0].flatten(1)

    def loss(self, pairs: Tensor, real: Tensor | None, noise: float, smoothness: float) -> Metrics:
        images, weights = self.standardise(pairs.flatten(0, 1), real), None if real is None else self.weights(real)
        return self.codec.loss(images, noise, smoothness, weights)[0]

    def decode(self, latents: Tensor) -> Tensor:
        images = self.codec.decode(latents.unflatten(1, (self.codec.sprites, -1))) * self.scale + self.background
        images = resized(images, self.field.shape[:2])
        return images.float() if self.field.fractional else images.round().clamp(0, 255).byte()


class SmallAutoencoder(nn.Module):
    """Encodes cameras as sprites, standardises vectors and one-hot encodes discrete values. Only cameras train.

    Args:
        sprites: The sprites of each camera.
        code: The size of a sprite's appearance code.
        sprite_size: A sprite's side, as a fraction of the image's longer side.
        noise: The noise on the latent in training.
        smoothness: The weight of the penalty on the change between consecutive latents.
    """

    def __init__(
        self,
        spec: Spec,
        image_size: int,
        sprites: Parts = 6,
        code: Length = 4,
        sprite_size: Fraction = 0.375,
        noise: Weight = 0.1,
        smoothness: Weight = 0.1,
    ) -> None:
        super().__init__()
        self.noise, self.smoothness = noise, smoothness
        self.parts: dict[str, SpriteCamera | FieldCodec] = {}
        slices, size = {}, 0
        for index, (key, field) in enumerate(spec.observations.items()):
            if field.kind == "image":
                self.parts[key] = SpriteCamera(field, image_size, sprites, code, sprite_size)
            else:
                self.parts[key] = FieldCodec(field)
            self.add_module(f"field_{index}", self.parts[key])  # Keys may be invalid as module names.
            slices[key], size = FieldSlice(size, self.parts[key].size), size + self.parts[key].size
        self.latent_shape = (1, size)
        self.layout = LatentLayout(spec, self.latent_shape, slices)
        self.calibrated = nn.Buffer(torch.tensor(False))

    @torch.no_grad()
    def calibrate(self, sample: Observation) -> None:
        """Compute backgrounds and scales from a sample, unless a checkpoint supplied them."""
        if not self.calibrated:
            for key, part in self.parts.items():
                part.calibrate(without_padding(sample, key), sample.get(real_key(key)))
            self.calibrated.fill_(True)

    def encode(self, observation: Observation) -> Tensor:
        """Encode fields [B, ...] to latents [B, 1, C]."""
        pieces = []
        for key, part in self.parts.items():
            values, real = without_padding(observation, key), observation.get(real_key(key))
            pieces.append(part.encode(values, real) if isinstance(part, SpriteCamera) else part.encode(values))
        return self.layout.cleared(torch.cat(pieces, 1).float()[:, None], observation)

    def decode(self, latents: Tensor) -> Observation:
        pieces = latents[:, 0].split([part.size for part in self.parts.values()], 1)
        return {key: part.decode(piece) for (key, part), piece in zip(self.parts.items(), pieces, strict=True)}

    def loss(self, pairs: Observation) -> tuple[Tensor, Metrics]:
        """Sum the cameras' sprite losses on pairs of consecutive observations [B, 2, ...]."""
        totals: Metrics = {}
        for key, part in self.parts.items():
            if isinstance(part, SpriteCamera):
                frames, real, any_present = without_padding(pairs, key), pairs.get(real_key(key)), True
                if real is not None:
                    present = real.flatten(1).any(1)
                    any_present = bool(present.any())
                    present[0] |= not any_present  # DDP needs a gradient for every parameter in every step.
                    frames, real = frames[present], real[present].flatten(0, 1)
                for name, term in part.loss(frames, real, self.noise, self.smoothness).items():
                    totals[name] = totals.get(name, 0) + (term if any_present else 0 * term)
        return torch.stack(list(totals.values())).sum(), totals
