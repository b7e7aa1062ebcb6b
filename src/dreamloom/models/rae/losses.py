"""The RAE decoder's loss (arXiv 2510.11690): L1, a perceptual distance, and a GAN term with its discriminator."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from dreamloom.config.schema import AugmentConfig, GanConfig, GanLossConfig
from dreamloom.core.devices import Distributed
from dreamloom.core.interfaces import Metrics
from dreamloom.models.rae.decoder import VitDecoder
from dreamloom.nn.pretrained.features import Perceptual
from dreamloom.nn.pretrained.vision import VisionEncoder

AUGMENT_DRAWS = 10
MAX_SHIFT = 0.125


def augment(images: Tensor, draws: Tensor, config: AugmentConfig) -> Tensor:
    """Apply shift, colour jitter and cutout to [B, C, H, W] in [0, 1], given uniform random `draws` [B, 10]."""
    shifts, recolours, cuts = (draws[:, :3] < config.prob)[..., None, None, None].unbind(1)
    down, right, brightness, saturation, contrast, cut_row, cut_column = draws[:, 3:, None, None, None].unbind(1)
    height, width = images.shape[2:]
    rows, columns = torch.arange(height, device=draws.device)[:, None], torch.arange(width, device=draws.device)
    x = images
    for axis, index, draw in ((2, rows, down), (3, columns, right)):
        side = x.shape[axis]
        source = index + (shifts * (2 * draw - 1) * MAX_SHIFT * side).round().long()
        x = x.gather(axis, source.clamp(0, side - 1).expand_as(x)).where((source >= 0) & (source < side), 0.5)
    coloured = x + (brightness - 0.5) / 2
    coloured = torch.lerp(coloured.mean(1, keepdim=True), coloured, 2 * saturation)
    coloured = torch.lerp(coloured.mean((1, 2, 3), keepdim=True), coloured, contrast + 0.5)
    inside = torch.maximum((rows / height - cut_row).abs(), (columns / width - cut_column).abs()) < config.cutout / 2
    return coloured.where(recolours, x).masked_fill(inside & cuts, 0.5)


class Discriminator(nn.Module):
    """Scores every token with small heads on the encoder's blocks. Higher logits mean real.

    `config.arch.heads` are spread evenly up to the last block. Without that key, each of the first `blocks` has one.
    """

    def __init__(self, encoder: VisionEncoder, blocks: int, config: GanConfig) -> None:
        super().__init__()
        self.encoder, self.config, width = encoder, config, config.arch.width
        self.blocks = list(range(min(blocks, encoder.depth)))
        if count := config.arch.heads:
            self.blocks = sorted({math.ceil(encoder.depth * head / count) - 1 for head in range(1, count + 1)})
        self.heads = nn.ModuleList(
            nn.Sequential(
                spectral_norm(nn.Conv2d(encoder.width, width, 1)),
                nn.LeakyReLU(0.2),
                spectral_norm(nn.Conv2d(width, width, 3, padding=1)),
                nn.LeakyReLU(0.2),
                spectral_norm(nn.Conv2d(width, 1, 1)),
            )
            for _ in self.blocks
        )

    def forward(self, images: Tensor, draws: Tensor) -> Tensor:
        grid = self.encoder.grid(images.shape[2:])
        blocks = self.encoder.tokens(augment(images, draws, self.config.augment), self.blocks)
        logits = [head(tokens.mT.unflatten(2, grid)) for head, tokens in zip(self.heads, blocks, strict=True)]
        return torch.cat(logits, 1).float()

    def loss(self, batch: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Metrics]:
        """Return the hinge or logistic loss. Real and reconstructed images get the same augmentation."""
        images, reconstructions, draws = batch
        real, fake = self(torch.cat([images, reconstructions]), draws.repeat(2, 1)).chunk(2)
        if self.config.loss.disc_loss == "hinge":
            total = ((1 - real).relu().mean() + (1 + fake).relu().mean()) / 2
        else:
            total = (F.softplus(-real).mean() + F.softplus(fake).mean()) / 2
        return total, {"real": real.mean(), "fake": fake.mean()}


class DecoderBatch(NamedTuple):
    images: Tensor  # [B, C, H, W] in [0, 1]
    tokens: Tensor  # [B, N, C], with noise added
    draws: Tensor  # uniform random numbers for the discriminator's augmentation
    epoch: float


def decoder_loss(
    decoder: VitDecoder,
    batch: DecoderBatch,
    config: GanLossConfig,
    perceptual: Perceptual,
    discriminator: Callable[[Tensor, Tensor], Tensor] | None,
    dist: Distributed,
) -> tuple[Tensor, Metrics, Tensor]:
    """Return L1 + perceptual + disc_weight · w · generator, its terms, and the reconstructions.

    w = ‖∇(L1 + perceptual)‖ / (‖∇generator‖ + 1e-6), with gradients at the last layer's weight, averaged over ranks.
    """
    hidden = decoder.hidden(batch.tokens)
    output = decoder.output(hidden).float()
    adversarial = discriminator is not None and batch.epoch >= config.disc_start
    patches = output.detach().requires_grad_() if adversarial else output
    reconstructions = decoder.assemble(patches)
    terms = dict.fromkeys(("l1", "perceptual", "generator", "adaptive_weight"), reconstructions.new_zeros(()))
    terms["l1"] = F.l1_loss(reconstructions, batch.images)
    if config.perceptual_weight and batch.epoch >= config.lpips_start:
        terms["perceptual"] = perceptual(reconstructions, batch.images).mean()
    total = terms["l1"] + config.perceptual_weight * terms["perceptual"]
    if adversarial and discriminator is not None:
        terms["generator"] = -discriminator(reconstructions, batch.draws).mean()
        # Take both gradients once, at the patches, so that each frozen network has one backward pass. They give w,
        # and the surrogate loss then backpropagates their weighted sum into the decoder.
        grads = [torch.autograd.grad(term, patches, retain_graph=True)[0] for term in (total, terms["generator"])]
        weight_grads = torch.stack([grad.flatten(0, 1).T @ hidden.detach().float().flatten(0, 1) for grad in grads])
        recon_norm, gan_norm = torch.linalg.matrix_norm(dist.mean(weight_grads.float()))
        terms["adaptive_weight"] = (recon_norm / (gan_norm + 1e-6)).clamp(max=config.max_d_weight)
        weight = config.disc_weight * terms["adaptive_weight"]
        surrogate = (output * (grads[0] + weight * grads[1])).sum()
        total = (total + weight * terms["generator"] - surrogate).detach() + surrogate
    return total, terms, reconstructions.detach()
