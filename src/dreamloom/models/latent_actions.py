"""Latent actions for videos that have none, by multiple choice learning (Lee et al., 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.nn.blocks import normalised, zeroed
from dreamloom.nn.pixels import Conv, ConvBlock, coordinates, depth_to_space, scaled, shrunk, warp

SIDE, WIDTH, STRIDE = 64, 32, 4
TEMPERATURE = 0.02  # in units of a step's log error
ERROR_FLOOR = 1e-6


class LatentActionModel(nn.Module):
    """Predicts one next frame for each action. A step's action is the one whose prediction is nearest.

    Action 0 always predicts no change. The others each warp and repaint the frame. The network is convolutional and
    sees one frame, so an action tends to mean the same motion everywhere.
    """

    def __init__(self, shape: tuple[int, ...], actions: int) -> None:
        super().__init__()
        *sides, channels = shape
        self.size = [STRIDE * max(round(side * min(SIDE / max(sides), 1) / STRIDE), 1) for side in sides]
        self.heads = actions - 1
        self.trunk = nn.Sequential(
            Conv(channels, WIDTH, 2 * STRIDE, STRIDE), nn.SiLU(), ConvBlock(WIDTH), ConvBlock(WIDTH)
        )
        self.affine = nn.Parameter(torch.randn(self.heads, 2, 3) * torch.tensor([0.1, 0.1, 0.3]))
        self.flow = zeroed(Conv(WIDTH, 3 * self.heads, 1))
        self.paint = zeroed(Conv(WIDTH, self.heads * STRIDE**2 * channels, 1))

    def errors(self, pairs: Tensor) -> Tensor:
        """Return the log squared error [B, actions] of each prediction, for an image field [B, 2, H, W, C]."""
        frame, following = shrunk(pairs.flatten(0, 1), self.size).unflatten(0, (-1, 2)).unbind(1)
        x = self.trunk(5 * (frame - frame.mean((2, 3), keepdim=True)).movedim(1, 3))
        x = normalised(x)
        local, gate = self.flow(x).movedim(3, 1).unflatten(1, (self.heads, 3)).split([2, 1], 2)
        rigid = torch.einsum("kij,jhw->kihw", self.affine, F.pad(coordinates(local)[0], (0, 0, 0, 0, 0, 1), value=1.0))
        flow = scaled(0.03 * local + 0.4 * gate.sigmoid() * rigid, self.size).flatten(0, 1)
        painted = depth_to_space(self.paint(x), STRIDE).movedim(3, 1).unflatten(1, (self.heads, -1))
        predicted = warp(frame.repeat_interleave(self.heads, 0), flow).view(painted.shape) + 0.03 * painted
        misses = torch.cat([frame[:, None], predicted], 1) - following[:, None]
        coarse = scaled(misses, local.shape[3:])  # Its gradient finds a large motion.
        return (torch.stack([each.square().mean((2, 3, 4)) for each in (misses, coarse)]) + ERROR_FLOOR).log().mean(0)

    def loss(self, pairs: Tensor, balance: float) -> Tensor:
        """Return the loss of each step's best predictions. A `balance` near 1 favours rare actions, so all are used."""
        errors = self.errors(pairs)
        with torch.no_grad():
            logits = -errors[:, 1:] / TEMPERATURE
            for _ in range(3):  # Sinkhorn's iterations
                logits = logits.log_softmax(1)
                logits = logits - balance * logits.logsumexp(0)
            changed = (errors[:, :1].exp() - ERROR_FLOOR) / errors[:, :1].exp()
        return (changed * logits.softmax(1) * errors[:, 1:]).sum(1).mean()
