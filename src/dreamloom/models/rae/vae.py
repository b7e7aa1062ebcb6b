"""A pretrained VAE as stage 1 of the image recipes. Nothing in it trains."""

from typing import Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from dreamloom.config.typed import Length
from dreamloom.core.batched import Observation
from dreamloom.core.errors import UserError
from dreamloom.core.spec import Spec
from dreamloom.nn.pretrained.vae import FrozenVae
from dreamloom.nn.pretrained.vision import as_bytes, as_floats


class VaeView(nn.Module):
    """The counterpart of an RAE's `View`. The VAE scales its own latents, so tokens and latents are the same."""

    mean: Tensor

    def __init__(self, vae: FrozenVae, size: tuple[int, int]) -> None:
        super().__init__()
        self.vae, self.grid = vae, (size[0] // vae.patch, size[1] // vae.patch)
        self.register_buffer("mean", torch.zeros(self.grid[0] * self.grid[1], vae.channels), persistent=False)

    @property
    def token_key(self) -> str:
        return repr((self.vae.fingerprint, self.grid))

    def tokens(self, images: Tensor) -> Tensor:
        return rearrange(self.vae.encode(as_floats(images)), "b c h w -> b (h w) c")

    def standardise(self, tokens: Tensor) -> Tensor:
        return tokens

    def encode(self, images: Tensor) -> Tensor:
        return self.tokens(images)

    def decode(self, latents: Tensor) -> Tensor:
        return as_bytes(self.vae.decode(rearrange(latents, "b (h w) c -> b c h w", h=self.grid[0])))


class PretrainedVae(nn.Module):
    """Encodes the one image of `spec`, whose size the image recipes take from `resolution`."""

    calibrated: Tensor
    encoder = None  # It has no ViT to serve as the feature network.

    def __init__(
        self,
        spec: Spec,
        vae_type: str = "sdvae-ema",
        resolution: Length | tuple[Length, Length] | None = None,
        sample_mode: Literal["mode"] = "mode",
    ) -> None:
        super().__init__()
        vae, (self.key,) = FrozenVae(vae_type), spec.cameras
        height, width = spec.observations[self.key].shape[:2]
        if height % vae.patch or width % vae.patch:
            raise UserError(
                f"The VAE needs sides that are multiples of {vae.patch}, and the images are {height}×{width}. "
                "Set stage_1.params.resolution."
            )
        self.view = VaeView(vae, (height, width))
        self.views, self.latent_shape = {self.key: self.view}, tuple(self.view.mean.shape)
        self.register_buffer("calibrated", torch.tensor(True))

    def encode(self, observation: Observation) -> Tensor:
        return self.view.encode(observation[self.key])

    def decode(self, latents: Tensor) -> Observation:
        return {self.key: self.view.decode(latents)}
