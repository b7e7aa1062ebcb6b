"""A frozen VAE of a latent diffusion model as stage 1 of the image recipes. Nothing in it trains."""

import functools
from pathlib import Path
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from dreamloom.config.typed import Length
from dreamloom.core.errors import UserError, import_extra
from dreamloom.core.interfaces import Observation
from dreamloom.core.spec import Spec
from dreamloom.nn.pretrained.hub import Frozen, fetching, weights_checksums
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
    """An `AutoencoderKL`. A latent is (posterior mean − shift) × scale, with the constants of the model's config."""

    def __init__(self, name: str) -> None:
        self.name, self._subfolder = (name, None) if Path(name).is_dir() else NAMES.get(name, (name, None))
        if "/" not in self.name and not Path(name).is_dir():
            raise UserError(f"{KEY} must be {', '.join(NAMES)}, a Hugging Face name or a folder, but is '{name}'.")
        self._class = import_extra("diffusers", "vae", "stage_1.target=vae").AutoencoderKL
        with fetching(self.name, KEY, "vae"):
            config = self._class.load_config(self.name, subfolder=self._subfolder)
            if (kind := config.get("_class_name")) != "AutoencoderKL":
                raise UserError(f"{KEY}: '{name}' is a {kind}, and must be an AutoencoderKL.")
            self.channels, self.patch = config["latent_channels"], 2 ** (len(config["block_out_channels"]) - 1)

    @functools.cached_property
    def model(self) -> Any:
        options = {"subfolder": self._subfolder, "use_safetensors": True, "low_cpu_mem_usage": False}
        with fetching(self.name, KEY, "vae"):
            model, report = self._class.from_pretrained(self.name, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{KEY}: the files of '{self.name}' lack {len(missing)} weight(s), such as {missing[0]}.")
        return model.float().eval().requires_grad_(False)

    @functools.cached_property
    def constants(self) -> tuple[list[float], list[float]]:
        """The shift and the scale, for each channel or for all."""
        config = self.model.config
        scale = [1 / std for std in config.latents_std] if config.latents_std else [config.scaling_factor]
        return list(config.latents_mean or [config.shift_factor or 0.0]), scale

    def on(self, device: torch.device) -> tuple[Any, Tensor, Tensor]:
        """Return the model, the shift and the scale on a device."""
        shift, scale = (torch.tensor(each, device=device)[:, None, None] for each in self.constants)
        return self.model if self.model.device == shift.device else self.model.to(device), shift, scale


class VaeView(nn.Module):
    """The counterpart of an RAE's `View`. The VAE scales its own latents, so tokens and latents are the same."""

    mean: Tensor

    def __init__(self, vae: FrozenVae, size: tuple[int, int]) -> None:
        super().__init__()
        self.vae, self.grid = vae, (size[0] // vae.patch, size[1] // vae.patch)
        self.register_buffer("mean", torch.zeros(self.grid[0] * self.grid[1], vae.channels), persistent=False)

    @property
    def token_key(self) -> str:
        return repr((weights_checksums(self.vae.model), self.vae.constants, self.grid))

    @torch.no_grad()
    def tokens(self, images: Tensor) -> Tensor:
        model, shift, scale = self.vae.on(images.device)
        latents = (model.encode(2 * as_floats(images) - 1).latent_dist.mode() - shift) * scale
        return rearrange(latents, "b c h w -> b (h w) c")

    def standardise(self, tokens: Tensor) -> Tensor:
        return tokens

    def encode(self, images: Tensor) -> Tensor:
        return self.tokens(images)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        model, shift, scale = self.vae.on(latents.device)
        grid = rearrange(latents, "b (h w) c -> b c h w", h=self.grid[0])
        return as_bytes((model.decode(grid / scale + shift).sample + 1) / 2)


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
