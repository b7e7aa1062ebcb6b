"""The named sizes, and the layer that all of the family's networks are made of."""

from typing import Literal, NamedTuple

from torch import nn

Size = Literal["1m", "3m", "15m", "50m", "100m", "200m"]


class Widths(NamedTuple):
    hidden: int
    recurrent: int
    classes: int  # of each categorical latent
    channels: int  # of the first convolution


SIZES: dict[str, Widths] = {  # The names count the parameters of the model and the policy, for one 64×64 camera.
    "1m": Widths(128, 128, 8, 16),
    "3m": Widths(256, 256, 16, 16),
    "15m": Widths(512, 512, 32, 64),
    "50m": Widths(768, 1152, 48, 96),
    "100m": Widths(1024, 2048, 56, 128),
    "200m": Widths(1536, 3072, 72, 160),
}


def activation(width: int) -> nn.Sequential:
    """Return LayerNorm and SiLU. The paper has RMSNorm, which torch has no fused kernel for on a CPU."""
    return nn.Sequential(nn.LayerNorm(width, eps=1e-4, bias=False), nn.SiLU())


def normed_mlp(inputs: int, width: int, depth: int) -> nn.Sequential:
    layers = [(nn.Linear(width if index else inputs, width), activation(width)) for index in range(depth)]
    return nn.Sequential(*(each for pair in layers for each in pair))
