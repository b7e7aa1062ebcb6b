"""*Tiles*, which are the pixels of one cell of scenery, and how they change: by scrolling or by replacement."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.devices import constant
from dreamloom.models.screen.latent import BASE, CELL
from dreamloom.models.screen.packing import Packing

SIDES = (-1, 0), (0, -1), (0, 1), (1, 0)
EARLIER = (-1, 0), (0, -1), (-1, -1), (-1, 1)  # the neighbours that come first in reading order

SCROLL = 12  # the most pixels in a step
SCROLL_STEPS = [step for size in range(1, SCROLL + 1) for step in (-size, size)]
SHIFTS = [(0, 0), *((0, step) for step in SCROLL_STEPS), *((step, 0) for step in SCROLL_STEPS)]
LEADING_TILES = 2  # A frame scrolls if this many of its tiles are more likely to move than not.

TILE_CODES = 2048  # stored tiles. Code 0 stands for none.
MAX_VOTES = 8
ROWS, WAYS = 8192, 10  # of the table of successors
LISTS = 2  # rows of that table for each tile: one for any place, and one for its own cell
FINGERPRINTS = 1_000_003
CONTEXTS = 10  # the tile alone (1), with its cell (1), its sides (4 + 1), or its earlier neighbours' changes (2 + 1)
COUNTERS, COUNT_DECAY = 262_139, 0.9995
EVIDENCE = 4 * CONTEXTS + len(EARLIER)  # features of a successor, which are mostly ratios of its counts


def read(planes: Tensor, frame: Tensor, cell: Tensor, shifts: Tensor) -> Tensor:
    """Return the pixels [N, S, CELL²] that `shifts` [N, S, 2] bring to N cells. The screen wraps around."""
    (height, width), steps = planes.shape[1:], torch.arange(CELL, device=cell.device)
    y = ((cell // (width // CELL) * CELL)[:, None] - shifts[..., 0])[..., None] + steps
    x = ((cell % (width // CELL) * CELL)[:, None] - shifts[..., 1])[..., None] + steps
    index = ((frame[:, None, None] * height + y % height) * width)[..., None] + (x % width)[..., None, :]
    return planes.flatten().index_select(0, index.flatten()).view(*index.shape[:2], CELL**2)


def split(planes: Tensor) -> Tensor:
    """Rearrange planes [B, H, W] to tiles [B, R, C, CELL²]."""
    return planes.unflatten(2, (-1, CELL)).unflatten(1, (-1, CELL)).transpose(2, 3).flatten(3)


def join(tiles: Tensor) -> Tensor:
    return tiles.unflatten(3, (CELL, CELL)).transpose(2, 3).flatten(3).flatten(1, 2)


def changed(before: Tensor, after: Tensor) -> Tensor:
    """Return [B, R, C] for two planes, with a one where any pixel differs."""
    by_row = (before - after).abs_().unflatten(1, (-1, CELL)).amax(2)  # Several times as fast as comparing and pooling.
    return by_row.unflatten(2, (-1, CELL)).amax(3).sign()


def neighbours(grid: Tensor, offsets: tuple[tuple[int, int], ...], frame: Tensor, cell: Tensor) -> Tensor:
    """Return [N, offsets] for N cells of a grid [B, R, C], with zeros beyond its edges."""
    width = grid.shape[2] + 2
    steps = constant([(1 + y) * width + 1 + x for y, x in offsets], grid).long()
    return F.pad(grid, (1, 1, 1, 1)).flatten(1)[frame[:, None], (cell + cell // grid.shape[2] * 2)[:, None] + steps]


def scrolling(before: Tensor, after: Tensor, changes: Tensor) -> Tensor:
    """Return how much better than standing still each shift explains each row and column of cells, [B, R + C, 24].

    `changes` is the result of `changed` for the two planes.
    """
    frames = Packing(changes.flatten(1).amax(1, keepdim=True) > 0, rounded=False)
    found, both = [], brightness(torch.stack([frames.spread(before), frames.spread(after)]))
    order = constant([SCROLL - step for step in (0, *SCROLL_STEPS)], both).long()
    for old, new in (both.unflatten(2, (-1, CELL)).mean(3), both.unflatten(3, (-1, CELL)).mean(4).mT.contiguous()):
        wrapped = old[..., torch.arange(-SCROLL, old.shape[2] + SCROLL, device=old.device) % old.shape[2]]
        errors = (wrapped.unfold(2, old.shape[2], 1) - new[:, :, None]).abs().mean(3)[..., order]
        found.append(3 * ((errors[..., :1] - errors[..., 1:]) / (errors[..., :1] + errors[..., 1:] + 1e-4)).relu())
    return frames.put(torch.cat(found, 1).flatten(1))[:, 0].unflatten(1, (-1, len(SCROLL_STEPS)))


def scroll_chance(moves: Tensor) -> Tensor:
    """Return the probability [B] that a frame scrolls, from the probabilities [B, R × C] that its tiles move."""
    return moves.topk(min(LEADING_TILES, moves.shape[1]), 1).values.mean(1)


def agreed_shifts(chances: Tensor) -> Tensor:
    """Return each tile's index in `SHIFTS`, from the probabilities [B, R, C, shifts].

    Independent shifts would tear the picture, so scrolling is decided once for the frame, and a row has one shift.
    """
    stay, shifts = chances[..., 0], chances[..., 1:]
    moves, by_row = shifts.sum(3), shifts.mean(2, keepdim=True)
    scrolls = scroll_chance(moves.flatten(1))[:, None, None]
    overall = by_row.mean(1, keepdim=True)
    across, down = (by_row + overall)[..., : len(SCROLL_STEPS)], 2 * overall.expand_as(by_row)[..., len(SCROLL_STEPS) :]
    shift = 1 + torch.cat([across, down], 3).argmax(3)
    return shift * ((scrolls > 0.5) & (2 * moves > scrolls * (stay + moves)))


def brightness(planes: Tensor) -> Tensor:
    """Return one number for each colour, from 0 to about 3. The unequal weights keep most colours apart."""
    high = (planes * (1 / BASE)).floor_()
    weighted = torch.add(planes, high, alpha=1.7 - BASE)
    return weighted.add_(high.mul_(1 / BASE).floor_(), alpha=0.6 - 1.7 * BASE).mul_(1 / BASE)


class Successors(NamedTuple):
    """The known successors of N tiles, with the counts that support each."""

    contexts: Tensor  # [N, CONTEXTS], as hashes
    codes: Tensor  # [N, S] of its successors, with 0 in unused places
    evidence: Tensor  # [N, S, EVIDENCE]


class SuccessorTable(nn.Module):
    """Hash tables of each tile's *successors*, which are the tiles that it turned into, and of their counts.

    Counts are kept in several contexts, as in context-mixing compression, so one example teaches a score's next digit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tiles = nn.Buffer(torch.zeros(TILE_CODES, CELL**2))
        self.votes = nn.Buffer(torch.zeros(TILE_CODES))
        self.successors = nn.Buffer(torch.zeros(ROWS, WAYS, dtype=torch.int32))  # context × TILE_CODES + next code
        self.counts = nn.Buffer(torch.zeros(COUNTERS))
        self.multipliers = nn.Buffer((torch.arange(CELL**2) + 17) ** 5 % FINGERPRINTS, persistent=False)

    def fingerprint(self, tiles: Tensor) -> Tensor:
        """Hash tiles [..., CELL²]."""
        return (tiles.long() * self.multipliers).sum(-1) % FINGERPRINTS

    def lookup(self, before: Tensor, after: Tensor, frame: Tensor, cell: Tensor) -> Successors:
        """Look up N cells of the fingerprints `before` [B, R, C]. Only `EARLIER` neighbours in `after` are read."""
        own = before.flatten(1)[frame, cell, None]
        sides = neighbours(before, SIDES, frame, cell) * self.multipliers[:4]
        changes = neighbours(after - before, EARLIER, frame, cell) * self.multipliers[4:8]
        every = sides.sum(1, keepdim=True)
        parts = [cell[:, None], sides, every, sides[:, :2] + changes[:, :2], every + changes.sum(1, keepdim=True)]
        contexts = self._contexts(own, torch.cat(parts, 1))
        codes = self._codes(contexts[:, :LISTS]).flatten(1)
        counts = self.counts[_counter(contexts[:, None], codes[..., None])] * (codes[..., None] > 0)
        left, stayed = counts.sum(1, keepdim=True) + 1, self.counts[_counter(contexts, 0)][:, None]
        evidence = [counts / (counts + 0.3), (counts + 1).log() / 3, counts / left, counts / (left + stayed)]
        evidence.append((changes != 0).float()[:, None].expand(-1, LISTS * WAYS, -1))
        return Successors(contexts, codes, torch.cat(evidence, 2))

    def leaving_rate(self, fingerprints: Tensor) -> Tensor:
        """Return how often each tile [B, R × C] was replaced: anywhere or in its own cell, whichever is more often."""
        cells = torch.arange(fingerprints.shape[1], device=fingerprints.device).expand_as(fingerprints)
        contexts = self._contexts(fingerprints.reshape(-1, 1), cells.reshape(-1, 1))
        codes = self._codes(contexts)
        left = (self.counts[_counter(contexts[..., None], codes)] * codes.sign()).sum(2)
        return (left / (left + self.counts[_counter(contexts, 0)] + 1e-9)).amax(1).view_as(fingerprints)

    def add(self, contexts: Tensor, after: Tensor, weights: Tensor, stayed: Tensor) -> None:
        """Count N tiles that `stayed` or turned into `after` [N, CELL²]. Those of weight 0 are ignored.

        Each code keeps its majority tile (Boyer and Moore, 1981). A new successor may evict the rarest one.
        """
        code = (self.fingerprint(after) % (TILE_CODES - 1) + 1) * ((weights > 0) & ~stayed)
        self.votes.index_add_(0, code, 2.0 * (self.tiles[code] == after).all(1) - 1)
        vacant = code * (self.votes[code] <= 0)
        self.tiles[vacant] = after
        self.votes.index_fill_(0, vacant, 1)  # Assigning a number would wait for a GPU.
        self.votes.clamp_(max=MAX_VOTES)
        stored = (self.tiles[code] == after).all(1) & (code > 0)
        row, entry = _row(contexts[:, :LISTS]) * stored[:, None], contexts[:, :LISTS] * TILE_CODES + code[:, None]
        held = self.successors[row].long()
        usage = self.counts[held % COUNTERS].where(held > 0, -1).where(held != entry[..., None], -2)
        self.successors[row, usage.argmin(2)] = entry.int()
        amounts = (weights * (stored | stayed)).repeat_interleave(CONTEXTS)
        self.counts.mul_(COUNT_DECAY).index_add_(0, _counter(contexts, code[:, None]).flatten(), amounts)

    def _contexts(self, own: Tensor, others: Tensor) -> Tensor:
        """Return the hashes of N tiles [N, 1] alone, and with each of `others` [N, K]."""
        others = others.abs() + self.multipliers[8 : 8 + others.shape[1]]
        return torch.cat([own, (own * 7919 + others) % FINGERPRINTS], 1)

    def _codes(self, contexts: Tensor) -> Tensor:
        """Return the successors' codes [N, K, WAYS] in the contexts [N, K], with 0 in unused places."""
        codes = self.successors[_row(contexts)] - contexts[..., None] * TILE_CODES
        return codes * ((codes >= 0) & (codes < TILE_CODES))


def _row(context: Tensor) -> Tensor:
    """Return a context's row in the table of successors. Row 0 is reserved for masked writes."""
    return context % (ROWS - 1) + 1


def _counter(context: Tensor, code: Tensor | int) -> Tensor:
    return (context * TILE_CODES + code) % COUNTERS
