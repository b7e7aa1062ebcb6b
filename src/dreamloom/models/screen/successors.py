"""A memory of what tiles were seen to turn into."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dreamloom.models.screen.latent import CELL
from dreamloom.models.screen.tiles import EARLIER, SIDES, neighbours

CODES = 2048  # stored tiles. Code 0 stands for none.
MAX_VOTES = 8
ROWS, WAYS = 8192, 10  # of the table of successors
LISTS = 2  # rows for each tile: one for any place, and one for its cell
FINGERPRINTS = 1_000_003
CONTEXTS = 10  # the tile alone; with its cell, each side or all; with the upper, the left or all earlier changes
COUNTERS, COUNT_DECAY = 262_139, 0.9995
EVIDENCE = 4 * CONTEXTS + len(EARLIER)


class Recalled(NamedTuple):
    """What the memory knows of N tiles."""

    contexts: Tensor  # [N, CONTEXTS], as hashes
    codes: Tensor  # [N, S] of its successors, with 0 in unused places
    evidence: Tensor  # [N, S, EVIDENCE]


class TileMemory(nn.Module):
    """Hash tables of the tiles that others turned into, of each tile's *successors*, and of how often those came.

    Successors are counted in several contexts, as a compressor would. So one example teaches which digit comes next.
    """

    tiles: Tensor
    votes: Tensor
    successors: Tensor  # each a context × CODES + the later tile's code
    counts: Tensor
    multipliers: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("tiles", torch.zeros(CODES, CELL**2))
        self.register_buffer("votes", torch.zeros(CODES))
        self.register_buffer("successors", torch.zeros(ROWS, WAYS, dtype=torch.int32))
        self.register_buffer("counts", torch.zeros(COUNTERS))
        self.register_buffer("multipliers", (torch.arange(CELL**2) + 17) ** 5 % FINGERPRINTS, persistent=False)

    def fingerprint(self, tiles: Tensor) -> Tensor:
        """Hash tiles [..., CELL²]."""
        return (tiles.long() * self.multipliers).sum(-1) % FINGERPRINTS

    def recall(self, before: Tensor, after: Tensor, frame: Tensor, cell: Tensor) -> Recalled:
        """Look up N cells of the fingerprints `before` [B, R, C]. Of `after`, only `EARLIER` neighbours are read."""
        own = before.flatten(1)[frame, cell, None]
        sides = neighbours(before, SIDES, frame, cell) * self.multipliers[:4]
        changes = neighbours(after - before, EARLIER, frame, cell) * self.multipliers[4:8]
        every = sides.sum(1, keepdim=True)
        parts = [cell[:, None], sides, every, sides[:, :2] + changes[:, :2], every + changes.sum(1, keepdim=True)]
        others = torch.cat(parts, 1).abs() + self.multipliers[8 : 7 + CONTEXTS]
        contexts = torch.cat([own, (own * 7919 + others) % FINGERPRINTS], 1)
        entries = self.successors[_row(contexts[:, :LISTS])].long()
        codes = (entries % CODES * (entries // CODES == contexts[:, :LISTS, None])).flatten(1)
        counts = self.counts[_counter(contexts[:, None], codes[..., None])] * (codes[..., None] > 0)
        changed, stayed = counts.sum(1, keepdim=True) + 1, self.counts[_counter(contexts, 0)][:, None]
        evidence = [counts / (counts + 0.3), (counts + 1).log() / 3, counts / changed, counts / (changed + stayed)]
        evidence.append((changes != 0).float()[:, None].expand(-1, LISTS * WAYS, -1))
        return Recalled(contexts, codes, torch.cat(evidence, 2))

    def add(self, contexts: Tensor, after: Tensor, weights: Tensor, stayed: Tensor) -> None:
        """Count N tiles that `stayed` or turned into `after` [N, CELL²]. Those of weight 0 are ignored.

        Each code keeps its majority tile (Boyer and Moore, 1981). A new successor may evict the rarest one.
        """
        code = (self.fingerprint(after) % (CODES - 1) + 1) * ((weights > 0) & ~stayed)
        self.votes.index_add_(0, code, 2.0 * (self.tiles[code] == after).all(1) - 1)
        vacant = code * (self.votes[code] <= 0)
        self.tiles[vacant] = after
        self.votes.index_fill_(0, vacant, 1)  # Assigning a number would wait for a GPU.
        self.votes.clamp_(max=MAX_VOTES)
        stored = (self.tiles[code] == after).all(1) & (code > 0)
        row, entry = _row(contexts[:, :LISTS]) * stored[:, None], contexts[:, :LISTS] * CODES + code[:, None]
        held = self.successors[row].long()
        worth = self.counts[held % COUNTERS].where(held > 0, -1).where(held != entry[..., None], -2)
        self.successors[row, worth.argmin(2)] = entry.int()
        amounts = (weights * (stored | stayed)).repeat_interleave(CONTEXTS)
        self.counts.mul_(COUNT_DECAY).index_add_(0, _counter(contexts, code[:, None]).flatten(), amounts)


def _row(context: Tensor) -> Tensor:
    """Row 0 is left to take the writes that are to be ignored."""
    return context % (ROWS - 1) + 1


def _counter(context: Tensor, code: Tensor | int) -> Tensor:
    return (context * CODES + code) % COUNTERS
