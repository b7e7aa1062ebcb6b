"""A frozen VAE of a latent diffusion model, loaded with diffusers."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.imports import import_extra
from dreamloom.nn.pretrained.hub import Frozen, fetching, weights_checksums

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
    def fingerprint(self) -> str:
        return repr((weights_checksums(self.model), self._constants))

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Encode images [B, 3, H, W] in [0, 1] to latents [B, C, h, w]."""
        model, shift, scale = self._on(images.device)
        return (model.encode(2 * images - 1).latent_dist.mode() - shift) * scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        model, shift, scale = self._on(latents.device)
        return (model.decode(latents / scale + shift).sample + 1) / 2

    @functools.cached_property
    def _constants(self) -> tuple[list[float], list[float]]:
        """The shift and the scale, for each channel or for all."""
        config = self.model.config
        scale = [1 / std for std in config.latents_std] if config.latents_std else [config.scaling_factor]
        return list(config.latents_mean or [config.shift_factor or 0.0]), scale

    def _on(self, device: torch.device) -> tuple[Any, Tensor, Tensor]:
        shift, scale = (torch.tensor(each, device=device)[:, None, None] for each in self._constants)
        return self.model if self.model.device == shift.device else self.model.to(device), shift, scale
