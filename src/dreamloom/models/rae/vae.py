"""A frozen VAE of a latent diffusion model as stage 1 of the image recipes. Nothing in it trains."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from dreamloom.config.typed import Length
from dreamloom.core.errors import UserError, import_extra
from dreamloom.core.interfaces import Observation
from dreamloom.core.spec import Spec
from dreamloom.nn.pretrained.hub import Frozen, fetching, load_model, weights_checksums
from dreamloom.nn.pretrained.vision import as_bytes, as_floats

KEY = "stage_1.params.vae_type"
NAMES = {  # RAEv2's names: the repository, and the folder in it.
    "sdvae-ema": ("stabilityai/sd-vae-ft-ema", None),
    "sdvae-mse": ("stabilityai/sd-vae-ft-mse", None),
    "sdxl-vae": ("madebyollin/sdxl-vae-fp16-fix", None),
    "flux": ("black-forest-labs/FLUX.1-dev", "vae"),
    "sd3.5": ("stabilityai/stable-diffusion-3.5-large", "vae"),
    "vavae": ("REPA-E/vavae-hf", None),
    "e2e-vavae": ("REPA-E/e2e-vavae-hf", None),
    "e2e-flux": ("REPA-E/e2e-flux-vae", None),
    "e2e-sd3.5": ("REPA-E/e2e-sd3.5-vae", None),
    "e2e-sdvae-mse": ("REPA-E/e2e-sdvae-hf", None),
}


class FrozenVae(Frozen):
    """An `AutoencoderKL`. A latent is (posterior mean − shift) × scale, with the constants of the model's config.

    It is the counterpart of an RAE's `View`, in which tokens and latents are the same.
    """

    def __init__(self, name: str, size: Sequence[int]) -> None:
        self.name, self._subfolder = (name, None) if Path(name).is_dir() else NAMES.get(name, (name, None))
        if "/" not in self.name and not Path(name).is_dir():
            raise UserError(f"{KEY} must be {', '.join(NAMES)}, a Hugging Face name or a folder, but is '{name}'.")
        self._class = import_extra("diffusers", "vae", "stage_1.target=vae").AutoencoderKL
        with fetching(self.name, KEY, "vae"):
            config = self._class.load_config(self.name, subfolder=self._subfolder)
            if (kind := config.get("_class_name")) != "AutoencoderKL":
                raise UserError(f"{KEY}: '{name}' is a {kind}, and must be an AutoencoderKL.")
            self.channels, patch = config["latent_channels"], 2 ** (len(config["block_out_channels"]) - 1)
        self.grid = (size[0] // patch, size[1] // patch)
        if size[0] % patch or size[1] % patch:
            raise UserError(
                f"The VAE needs sides that are multiples of {patch}, and the images are {size[0]}×{size[1]}. "
                "Set stage_1.params.resolution."
            )

    @functools.cached_property
    def model(self) -> Any:
        options: dict[str, Any] = {"subfolder": self._subfolder, "use_safetensors": True, "low_cpu_mem_usage": False}
        with fetching(self.name, KEY, "vae"):
            return load_model(self._class, self.name, KEY, **options).float()

    @property
    def token_key(self) -> str:
        return repr((weights_checksums(self.model), self._constants(), self.grid))

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        model, shift, scale = self._on(images.device)
        latents = (model.encode(2 * as_floats(images) - 1).latent_dist.mode() - shift) * scale
        return rearrange(latents, "b c h w -> b (h w) c")

    tokens = encode

    def standardise(self, tokens: Tensor) -> Tensor:
        return tokens

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        model, shift, scale = self._on(latents.device)
        grid = rearrange(latents, "b (h w) c -> b c h w", h=self.grid[0])
        return as_bytes((model.decode(grid / scale + shift).sample + 1) / 2)

    def _constants(self) -> tuple[list[float], list[float]]:
        """Return the shift and the scale, for each channel or for all."""
        config = self.model.config
        scale = [1 / std for std in config.latents_std] if config.latents_std else [config.scaling_factor]
        return list(config.latents_mean or [config.shift_factor or 0.0]), scale

    def _on(self, device: torch.device) -> tuple[Any, Tensor, Tensor]:
        shift, scale = (torch.tensor(each, device=device)[:, None, None] for each in self._constants())
        return self.model if self.model.device == shift.device else self.model.to(device), shift, scale


class PretrainedVae(nn.Module):
    """Encodes the one image of `spec`, whose size the image recipes take from `resolution`.

    Args:
        vae_type: An `AutoencoderKL` of diffusers with safetensors weights: a Hugging Face name, a folder, or RAEv2's
            `sdvae-ema`, `sdvae-mse`, `sdxl-vae`, `flux`, `sd3.5`, `vavae`, `e2e-vavae`, `e2e-flux`, `e2e-sd3.5` or
            `e2e-sdvae-mse`.
        resolution: A side, or [height, width]. By default it follows `training.image_size`.
        sample_mode: Latents are the posterior's mean.
    """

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
        (self.key,) = spec.cameras
        self.view = view = FrozenVae(vae_type, spec.observations[self.key].shape)
        self.views, self.latent_shape = {self.key: view}, (view.grid[0] * view.grid[1], view.channels)
        self.register_buffer("calibrated", torch.tensor(True))

    def encode(self, observation: Observation) -> Tensor:
        return self.view.encode(observation[self.key])

    def decode(self, latents: Tensor) -> Observation:
        return {self.key: self.view.decode(latents)}
