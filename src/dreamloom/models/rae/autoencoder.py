"""The representation autoencoder (RAE, arXiv 2510.11690): a frozen pretrained encoder and a learned decoder."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Count, Fraction, Length, Weight
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import LATENT, Metrics, Observation, real_key, without_padding
from dreamloom.core.spec import Spec
from dreamloom.core.weights import load_weights, read_weights
from dreamloom.models.fields import FieldCodec, FieldSlice, LatentLayout
from dreamloom.models.rae.decoder import VitDecoder
from dreamloom.models.rae.raev2_weights import convert_decoder
from dreamloom.nn.blocks import masked_mean
from dreamloom.nn.pretrained.vision import VisionEncoder, as_bytes, as_floats
from dreamloom.nn.transformer import check_heads

CALIBRATION_BATCH = 64
VARIANCE_EPS = 1e-5
MAX_TOKENS = 2**16  # Attention is quadratic in them.


class Tokenizer:
    """Averages layer-normed encoder blocks. With several, except for DINOv2, it adds the last one's mean token."""

    def __init__(self, encoder: VisionEncoder, layers: Sequence[int] | None, share: float = 1.0) -> None:
        published = encoder.published if layers is None else None
        first = range(max(round(share * encoder.depth), 1))
        chosen = published.layers if published else first if layers is None else layers
        if not chosen or not all(-encoder.depth <= layer < encoder.depth for layer in chosen):
            raise UserError(
                f"stage_1.params.layers must name blocks from 0 to {encoder.depth - 1}, or from the end as -1, "
                f"but is {list(chosen)}."
            )
        self.encoder, self.layers = encoder, sorted({layer % encoder.depth for layer in chosen})
        self.adds_mean = (published.multi_layer if published else len(self.layers) > 1) and not encoder.is_dinov2

    @torch.no_grad()
    def __call__(self, images: Tensor, grid: tuple[int, int]) -> Tensor:
        blocks = self.encoder.tokens(as_floats(images), self.layers, grid)
        tokens = torch.stack(blocks).mean(0)
        return tokens + blocks[-1].mean(1, keepdim=True) if self.adds_mean else tokens


class View(nn.Module):
    """The autoencoder of one camera. *Tokens* are the tokenizer's output, and *latents* are standardised tokens."""

    mean_picture = "the mean of the pictures' tokens"
    mean: Tensor
    variance: Tensor

    def __init__(self, tokenizer: Tokenizer, decoder: VitDecoder, noise_tau: float, pooled_variance: bool) -> None:
        super().__init__()
        self.pooled_variance = pooled_variance
        self.tokenizer, self.decoder, self.noise_tau, self.grid = tokenizer, decoder, noise_tau, decoder.grid
        shape = (self.grid[0] * self.grid[1], tokenizer.encoder.width)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @property
    def token_key(self) -> str:
        """A cache key that covers everything on which an image's tokens depend."""
        tokenizer, shape = self.tokenizer, self.decoder.shape
        return repr((tokenizer.encoder.fingerprint, tokenizer.layers, tokenizer.adds_mean, self.grid, shape))

    def tokens(self, images: Tensor) -> Tensor:
        return self.tokenizer(images, self.grid)

    def calibrate(self, batches: Iterable[Tensor]) -> None:
        """Compute the mean and variance of each channel and position over batches of tokens, ignoring NaNs."""
        sums = torch.zeros(3, *self.mean.shape, dtype=torch.float64)
        for tokens in batches:
            values = tokens.cpu().double()
            sums += torch.stack([values.isfinite().sum(0), values.nansum(0), values.square().nansum(0)])
        mean, square = sums[1:] / sums[0].clamp(min=1)
        self.mean.copy_(mean)
        variance, measured = (square - mean.square()).clamp(min=0), sums[0] > 1
        if self.pooled_variance:  # Per-position variance would amplify the noise of a static background.
            variance, measured = masked_mean(variance, measured, 0), measured.any(0)
        self.variance.copy_(variance.where(measured, 1.0))

    def standardise(self, tokens: Tensor) -> Tensor:
        return (tokens - self.mean) / (self.variance + VARIANCE_EPS).sqrt()

    def noised(self, tokens: Tensor, uniform: Tensor, normal: Tensor) -> Tensor:
        """Add noise σε with σ ~ U(0, noise_tau) per sample, so that the decoder tolerates generated latents."""
        return tokens + self.noise_tau * uniform[:, None, None] * normal

    def encode(self, images: Tensor) -> Tensor:
        return self.standardise(self.tokens(images))

    def restore(self, latents: Tensor) -> Tensor:
        return torch.addcmul(self.mean, latents, (self.variance + VARIANCE_EPS).sqrt())

    def decode(self, latents: Tensor) -> Tensor:
        return as_bytes(self.decoder(self.restore(latents)))


class RepresentationAutoencoder(nn.Module):
    """Encodes each camera as a grid of tokens. Other fields are concatenated into further tokens, padded with zeros.

    Args:
        encoder_name: A DINOv2, DINOv3, SigLIP, SigLIP2, MAE or ViT: its Hugging Face name, a folder, or RAEv2's name.
        layers: The blocks to average, counted from 0 or from the end as -1. By default `layer_share` chooses them.
        layer_share: The fraction of the blocks to average, starting at the first.
        resolution: A side, or [height, width]. By default `training.image_size` at the data's median aspect ratio.
        decoder_patch_size: A token's side in output pixels, by default the encoder's. The input is rescaled to match.
        decoder_width: The decoder's width. RAEv2's `decoder_config_path` may stand for this and the next three.
        decoder_depth: The decoder's blocks.
        decoder_heads: The decoder's attention heads.
        decoder_mlp_width: The width of the decoder's MLPs, by default 4 × `decoder_width`.
        noise_tau: In training, tokens get noise with σ ~ U(0, `noise_tau`).
        pooled_variance: Standardises by each channel's variance over all positions, so a static background counts less.
        pretrained_decoder_path: The state dict of one of RAEv2's decoders.
        normalization_stat_path: RAEv2's file of the latents' `mean` and `var`, each [C, H, W].
        convention: `raev2` computes tokens as RAEv2's weights need them: with ImageNet's input statistics, resizing
            without antialiasing, antialiased DINOv2 positions, SigLIP's learned final norm, and ε = 1e-5 for DINO. A
            pretrained decoder without a statistics file then gets tokens that are not standardised.
        decoder_overlap: The fraction of a patch that each token also paints beyond its borders, which removes seams.
            The image recipes give a new decoder 0.25, and a loaded one keeps its own.
        encoder_dir: A folder of DINOv3's original files, which replace the download of a `dinov3` encoder.
    """

    calibrated: Tensor

    def __init__(
        self,
        spec: Spec,
        image_size: int,
        encoder_name: str = "facebook/dinov2-small",
        layers: list[int] | None = None,
        layer_share: Fraction = 1.0,
        resolution: Length | tuple[Length, Length] | None = None,
        decoder_patch_size: Count | None = None,
        decoder_width: Count = 192,
        decoder_depth: Length = 2,
        decoder_heads: Count = 4,
        decoder_mlp_width: Count | None = None,
        noise_tau: Weight = 0.8,
        pooled_variance: bool = False,
        pretrained_decoder_path: str | None = None,
        normalization_stat_path: str | None = None,
        convention: Literal["raev2"] | None = None,
        decoder_overlap: Fraction = 0.0,
        encoder_dir: str | None = None,
    ) -> None:
        super().__init__()
        if not spec.cameras:
            raise UserError("stage_1.target=rae encodes pictures, and there are none. Set env.pixels=true.")
        check_heads(decoder_width, decoder_heads, "stage_1.params.decoder_width and decoder_heads")
        self.encoder = VisionEncoder(encoder_name, "stage_1.params.encoder_name", convention == "raev2", encoder_dir)
        self.decoder_path, self.statistics_path = pretrained_decoder_path, normalization_stat_path
        tokenizer, patch = Tokenizer(self.encoder, layers, layer_share), decoder_patch_size or self.encoder.patch
        sizes = (decoder_width, decoder_depth, decoder_heads, decoder_mlp_width or 4 * decoder_width)
        self.views: dict[str, View] = {}
        for index, key in enumerate(spec.cameras):
            shape = spec.observations[key].shape
            scale = min(image_size / max(shape[:2]), 1)
            grid = self.encoder.grid(as_size(resolution) or [round(side * scale) for side in shape[:2]], patch)
            if grid[0] * grid[1] > MAX_TOKENS:
                raise UserError(
                    f"An image would have {grid[0]}×{grid[1]} tokens, and the limit is {MAX_TOKENS:,} in all. "
                    "Lower training.image_size or stage_1.params.resolution."
                )
            decoder = VitDecoder(self.encoder.width, grid, patch, shape, *sizes, decoder_overlap)
            self.views[key] = View(tokenizer, decoder, noise_tau, pooled_variance)
            self.add_module(f"view_{index}", self.views[key])  # Keys may be invalid as module names.
        self.others = {key: FieldCodec(field) for key, field in spec.observations.items() if key not in self.views}
        for index, codec in enumerate(self.others.values()):
            self.add_module(f"field_{index}", codec)
        self._counts = [len(view.mean) for view in self.views.values()]
        self._counts.append(-(-sum(codec.size for codec in self.others.values()) // self.encoder.width))
        self.latent_shape = (sum(self._counts), self.encoder.width)
        parts, start = {}, 0
        for key, part in (self.views | self.others).items():
            size, cells = (part.mean.numel(), part.grid) if isinstance(part, View) else (part.size, (1, 1))
            parts[key] = FieldSlice(start, size, cells)
            start += parts[key].size
        self.layout = LatentLayout(spec, self.latent_shape, parts)
        self.register_buffer("calibrated", torch.tensor(False))

    @property
    def latent_key(self) -> str:
        """A cache key for the output of `encode`. It does not depend on the decoder."""
        buffers = {name: value.cpu().clone() for name, value in self.state_dict().items() if ".decoder." not in name}
        keys = "".join(view.token_key for view in self.views.values())
        return hashlib.sha256(keys.encode() + safetensors.torch.save(buffers)).hexdigest()

    def load_pretrained(self, load_encoder: bool = True) -> None:
        """Load the configured decoder and statistics. `load_encoder` makes a missing encoder fail before any work."""
        _ = load_encoder and self.encoder.model
        if self.decoder_path:
            source = f"stage_1.params.pretrained_decoder_path ({self.decoder_path})"
            self._load_raev2_decoder(read_weights(Path(self.decoder_path).expanduser(), source), source)
        for view in self.views.values():
            if self.statistics_path:
                source = f"stage_1.params.normalization_stat_path ({self.statistics_path})"
                stats = read_weights(Path(self.statistics_path).expanduser(), source)
                shape = (self.encoder.width, *view.grid)
                for name, buffer in (("mean", view.mean), ("var", view.variance)):
                    if name not in stats or (stats[name] is not None and getattr(stats[name], "shape", ()) != shape):
                        raise UserError(f"{source} must hold 'mean' and 'var', each of shape {list(shape)}.")
                    if stats[name] is not None:
                        buffer.copy_(stats[name].flatten(1).T)
                self.calibrated.fill_(not self.others)

    def load_ckpt(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Load a state dict of this class, or the decoder in one of RAEv2's autoencoder."""
        if "decoder.decoder_embed.weight" not in weights:
            return load_weights(self, weights, source)
        decoder = {key.removeprefix("decoder."): value for key, value in weights.items() if key.startswith("decoder.")}
        self._load_raev2_decoder(decoder, source)

    def _load_raev2_decoder(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Load a decoder in RAEv2's layout. By its convention, latents without a statistics file are the tokens."""
        for view in self.views.values():
            load_weights(view.decoder, convert_decoder(weights, source), source)
            if self.encoder.raev2 and not self.statistics_path:
                view.variance.fill_(1 - VARIANCE_EPS)
                self.calibrated.fill_(not self.others)

    @torch.no_grad()
    def calibrate(self, sample: Observation) -> None:
        """Compute the normalisation statistics from a sample, unless a checkpoint supplied them."""
        if not self.calibrated:
            masks = self.layout.real(sample).split(self._counts, 1)
            for (key, view), real in zip(self.views.items(), masks, strict=False) if not self.statistics_path else ():
                present = real.flatten(1).any(1)
                images = without_padding(sample, key)[present]
                batches = zip(images.split(CALIBRATION_BATCH), real[present].split(CALIBRATION_BATCH), strict=True)
                view.calibrate(view.tokens(part).where(mask, torch.nan) for part, mask in batches if len(part))
            for key, codec in self.others.items():
                codec.calibrate(sample[key], sample.get(real_key(key)))
            self.calibrated.fill_(True)

    def encode(self, observation: Observation) -> Tensor:
        """Encode fields [B, ...] to latents [B, N, C]."""
        parts = []
        for key, view in self.views.items():
            images, real = without_padding(observation, key), observation.get(real_key(key))
            if real is None:
                parts.append(view.encode(images))
            else:  # Skip missing cameras, since the encoder is most of the cost.
                present = real[:, 0, 0, 0]
                parts.append(view.mean.new_zeros(len(present), *view.mean.shape))
                if present.any():
                    parts[-1][present] = view.encode(images[present])
        if self.others:
            values = torch.cat([codec.encode(observation[key]).float() for key, codec in self.others.items()], 1)
            parts.append(F.pad(values, (0, -values.shape[1] % self.encoder.width)).unflatten(1, (self._counts[-1], -1)))
        return self.layout.cleared(torch.cat(parts, 1), observation)

    def decode(self, latents: Tensor) -> Observation:
        *grids, rest = latents.split(self._counts, 1)
        decoded = {key: view.decode(grid) for (key, view), grid in zip(self.views.items(), grids, strict=True)}
        rest = rest.flatten(1)
        for key, codec in self.others.items():
            decoded[key], rest = codec.decode(rest[:, : codec.size]), rest[:, codec.size :]
        return decoded

    def loss(self, pairs: Observation) -> tuple[Tensor, Metrics]:
        """Return the L1 loss on the second observation of each pair, using its cached latent if the batch has one."""
        second, errors = {key: value[:, -1] for key, value in pairs.items() if key != LATENT}, []
        latents = pairs[LATENT] if LATENT in pairs else self.encode(second)
        for (key, view), latent in zip(self.views.items(), latents.split(self._counts, 1), strict=False):
            tokens = view.noised(view.restore(latent), torch.rand_like(latent[:, 0, 0]), torch.randn_like(latent))
            error, real = (view.decoder(tokens) - as_floats(second[key])).abs(), second.get(real_key(key))
            errors.append(error.mean() if real is None else masked_mean(error, real.movedim(3, 1)))
        total = torch.stack(errors).mean()
        return total, {"l1": total}


def as_size(resolution: int | Sequence[int] | None) -> Sequence[int] | None:
    """Return (height, width). A single number means a square."""
    return (resolution, resolution) if isinstance(resolution, int) else resolution
