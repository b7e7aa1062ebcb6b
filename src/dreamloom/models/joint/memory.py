"""A small code for what the recent frames add to the newest one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEADS, HEAD_WIDTH = 4, 8
SLOPES = (1.0, 0.25, 0.05, 0.0)  # what each head's score loses for each step of a frame's age


class Memory(nn.Module):
    """Attention pooling over a window of frames, with a linear bias toward recent ones, as in ALiBi."""

    slopes: Tensor

    def __init__(self, inputs: int, frames: int, size: int) -> None:
        super().__init__()
        self.frames, self.size = frames, size
        self.embed = nn.Linear(inputs, HEADS * HEAD_WIDTH)
        self.score = nn.Linear(HEADS * HEAD_WIDTH, HEADS, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, size)
        self.register_buffer("slopes", torch.tensor(SLOPES), persistent=False)

    def forward(self, summaries: Tensor, mask: Tensor, count: int) -> Tensor:
        """Return the codes [B, count, size] at the last `count` of the frames [B, T, F]."""
        values, times = F.silu(self.embed(summaries)), torch.arange(summaries.shape[1], device=mask.device)
        age = times[-count:, None] - times
        bias = (-age * self.slopes[:, None, None]).masked_fill((age < 0) | (age >= self.frames), -1e9)
        scores = self.score(values).float().masked_fill(~mask[..., None], -1e4).mT[:, :, None] + bias
        pooled = scores.softmax(-1) @ values.unflatten(-1, (HEADS, -1)).transpose(1, 2).float()
        return self.out(pooled.transpose(1, 2).flatten(2)).float().tanh()
