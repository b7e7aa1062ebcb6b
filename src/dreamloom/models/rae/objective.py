"""The RAE decoder's loss: L1, a perceptual distance, and a GAN term with an adaptive weight (arXiv 2510.11690)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.config.schema import GanLossConfig
from dreamloom.core.batched import Metrics
from dreamloom.core.distributed import Distributed
from dreamloom.models.rae.decoder import VitDecoder
from dreamloom.nn.pretrained.perceptual import Perceptual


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
