"""Computing on only the used entries of a padded batch, since most sprite slots are empty."""

import torch
from torch import Tensor

from dreamloom.core.interfaces import rows_where
from dreamloom.models.screen.latent import PROTOTYPE


def occupied(rows: Tensor) -> Tensor:
    """Return which rows [..., C] of sprites or tracks are in use."""
    return rows[..., PROTOTYPE] > 0


def has_fixed_shapes(tensor: Tensor) -> bool:
    """Return whether shapes must not depend on values: in a compiled or exported graph, and off the CPU."""
    return torch.compiler.is_compiling() or tensor.device.type != "cpu"


class Packing:
    """The M entries of a mask [B, K] that are true. With fixed shapes it is all entries, and `valid` is the mask.

    In bfloat16, M is `rounded` up by repeats of the last entry, which `put` and `sum` drop. oneDNN generates and keeps
    a kernel for each new shape of a matmul, which takes longer than the product itself, and about 1 MB.
    """

    def __init__(self, mask: Tensor, rounded: bool = True) -> None:
        self.mask, self.fixed, flat = mask, has_fixed_shapes(mask), mask.flatten()
        self.index = torch.arange(flat.shape[0], device=mask.device) if self.fixed else flat.nonzero()[:, 0]
        self.count = self.index.shape[0]
        if rounded and not self.fixed and self.count and torch.is_autocast_enabled("cpu"):
            repeats = -self.count % max(2 ** self.count.bit_length() // 16, 32)
            self.index = torch.cat([self.index, self.index[-1:].expand(repeats)])
        self.frame = self.index // mask.shape[1]  # each entry's index in the batch
        self.slot = self.index - self.frame * mask.shape[1]
        self.valid = self.take(mask)

    def take(self, padded: Tensor) -> Tensor:
        """Select the entries of a padded tensor: [B, K, ...] to [M, ...]."""
        return padded.flatten(0, 1) if self.fixed else padded.flatten(0, 1).index_select(0, self.index)

    def put(self, packed: Tensor, fill: float = 0) -> Tensor:
        """Pad the entries with `fill`: [M, C] to [B, K, C]."""
        if self.fixed:
            return packed.where(self.valid[:, None], fill).view(-1, self.mask.shape[1], packed.shape[1])
        padded = packed.new_full((self.mask.numel(), packed.shape[1]), fill)
        return padded.index_copy_(0, self.index[: self.count], packed[: self.count]).unflatten(0, self.mask.shape)

    def put_into(self, padded: Tensor, packed: Tensor) -> Tensor:
        """Return a copy of `padded` [B, K, ...] with the entries [M, ...] in their places."""
        if self.fixed:
            return rows_where(self.valid, packed, padded.flatten(0, 1)).view_as(padded)
        return padded.flatten(0, 1).index_copy(0, self.index[: self.count], packed[: self.count]).view_as(padded)

    def spread(self, values: Tensor) -> Tensor:
        """Give each entry its frame's values: [B, ...] to [M, ...]."""
        return values.index_select(0, self.frame)

    def sum(self, packed: Tensor) -> Tensor:
        """Sum each frame's entries: [M, C] to [B, C]."""
        if self.fixed:
            return self.put(packed).sum(1)
        sums = packed.new_zeros(len(self.mask), packed.shape[1])
        return sums.index_add_(0, self.frame[: self.count], packed[: self.count])

    def place(self, frame: Tensor, slot: Tensor) -> Tensor:
        """Return the indices of entries among the M. That of an unused entry is arbitrary."""
        index = frame * self.mask.shape[1] + slot
        return index if self.fixed else (self.mask.flatten().cumsum(0) - 1).clamp(min=0)[index]


def used_slots(mask: Tensor, least: int = 1) -> int:
    """Return a number of leading slots that covers the true entries of a mask [B, K]."""
    if has_fixed_shapes(mask):
        return mask.shape[1]
    return max(int((mask.any(0) * torch.arange(1, 1 + mask.shape[1])).max()), least)
