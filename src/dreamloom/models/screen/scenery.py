"""The dynamics of the scenery's pixels. Unless there is a cut, each tile stays, scrolls or is replaced."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.interfaces import Metrics
from dreamloom.models.screen import embed, tiles
from dreamloom.models.screen.cuts import Cuts
from dreamloom.models.screen.latent import BASE, CELL, SPOT_REACH, ScreenLayout, unpack
from dreamloom.models.screen.packing import Packing
from dreamloom.models.screen.tiles import EARLIER, EVIDENCE, SCROLL_STEPS, SHIFTS, SIDES, TILE_CODES, Successors
from dreamloom.nn.blocks import mlp, normalised, zeroed

REPLACE = len(SHIFTS)  # A tile's logits are those of the shifts, and from this index on those of its successors.
MARGIN = (4, 8)  # pixels that are read around a tile
TRAINED_TILES = 256  # in each update
TILE_WEIGHT = 20.0
PASSES = 3
MIN_CHANCE = 0.45  # the probability from which a tile is replaced: below 0.5, since either of two steps may change it
MIN_SCROLL = 0.3  # the score of `tiles.scrolling` from which a row or a column counts as scrolling
# A tile is predicted if it was replaced in this share of its steps, or lies this many pixels from a sprite's centre.
MIN_LEAVING_RATE, SPRITE_REACH = 0.002, 12
SCOUT_SPACING, MIN_SCOUTED = 11, 0.05  # So is every 11th, and then all, if a frame has this chance of scrolling.
WIDTH, EVENT_WIDTH, KEY = 96, 32, 16


class TileCondition(NamedTuple):
    """The sprites' events and the rewards in one step of B frames, on which the scenery's change is conditioned."""

    positions: Tensor  # [B, K, 2], far away for an unused slot
    events: Tensor  # [B, K, E]
    summary: Tensor  # [B, S]
    rewards: Tensor  # [B, 2], of this step and the one before, since a score may lag

    @property
    def overall(self) -> Tensor:
        """Return the features [B, S + 4] that apply to all of a frame's tiles."""
        rewards = 4 * torch.cat([self.rewards.sign(), (self.rewards != 0).float()], 1)
        return torch.cat([normalised(self.summary) / 2, rewards], 1)


class _Frames(NamedTuple):
    """What the network reads of B frames of scenery."""

    windows: Tensor  # [B, R, C, height, width], the brightness around each tile
    scrolls: Tensor  # [B, R + C, 24], as from `tiles.scrolling`, for the step that led here
    changed: Tensor  # [B, R, C], in that step

    @classmethod
    def of(cls, earlier: Tensor, scenery: Tensor) -> "_Frames":
        padded = F.pad(tiles.brightness(scenery), (MARGIN[1], MARGIN[1], MARGIN[0], MARGIN[0]))
        windows = padded.unfold(1, CELL + 2 * MARGIN[0], CELL).unfold(2, CELL + 2 * MARGIN[1], CELL)
        changed = tiles.changed(earlier, scenery)
        return cls(windows, tiles.scrolling(earlier, scenery, changed), changed)


def summarise(scenery: Tensor) -> Tensor:
    """Return the cells of planes [B, H, W], as the encoder computes them."""
    reach, inner = SPOT_REACH, slice(SPOT_REACH, -SPOT_REACH)
    own = scenery[:, inner, inner]
    spots = (own != scenery[:, : -2 * reach, inner]) & (own != scenery[:, 2 * reach :, inner])
    spots = spots & (own != scenery[:, inner, : -2 * reach]) & (own != scenery[:, inner, 2 * reach :])
    planes = torch.cat([unpack(scenery, 3, dim=1), F.pad(spots.float(), (reach,) * 4)[:, None] * CELL**2], 1)
    means = F.avg_pool2d(planes, CELL).floor().clamp(max=BASE - 1)
    return sum((means[:, place] * BASE**place for place in range(1, 4)), means[:, 0])


class SceneryDynamics(nn.Module):
    """Predicts each tile's change from its surroundings, its nearest sprite and how its row and column scrolled."""

    def __init__(self, layout: ScreenLayout, event: int, summary: int) -> None:
        super().__init__()
        self.layout = layout
        window = (CELL + 2 * MARGIN[0]) * (CELL + 2 * MARGIN[1])
        self.pixels, self.places = nn.Linear(window, WIDTH), zeroed(nn.Embedding(layout.rows * layout.columns, WIDTH))
        self.scroll = nn.Linear(len(SCROLL_STEPS), 2 * WIDTH, bias=False)
        self.frame = nn.Linear(summary + 4, WIDTH, bias=False)
        self.event = nn.Linear(event, EVENT_WIDTH)
        self.cause = nn.Linear(EVENT_WIDTH + embed.OFFSET_SIZE, WIDTH, bias=False)  # reads the nearest sprite
        self.changed, self.trunk = nn.Linear(1 + len(SIDES), WIDTH, bias=False), mlp(WIDTH, WIDTH, 2)
        self.operation = nn.Linear(WIDTH, REPLACE + 1)
        self.operation.bias.data[0] = 8
        self.query, self.keys = nn.Linear(WIDTH, KEY + EVIDENCE), zeroed(nn.Embedding(TILE_CODES, KEY))
        self.memory, self.cuts = tiles.SuccessorTable(), Cuts(layout, summary + 4)
        self.shifts = nn.Buffer(torch.tensor(SHIFTS), persistent=False)

    def forward(self, earlier: Tensor, scenery: Tensor, cells: Tensor, condition: TileCondition) -> tuple[Tensor, ...]:
        """Return the likeliest next planes [B, H, W], and their cells. Only the `_candidates` can change.

        A replacement depends on those above it and to its left, or a digit would be a mixture of the likely ones.
        The tiles after a changed one are therefore predicted again, `PASSES` times.
        """
        frames, current = _Frames.of(earlier, scenery), tiles.split(scenery)
        before = self.memory.fingerprint(current)

        def predict(chosen: Packing) -> tuple[Tensor, Successors, Tensor]:
            hidden = self._encode(frames, condition, chosen.frame, chosen.slot)
            successors = self.memory.lookup(before, before, chosen.frame, chosen.slot)
            return hidden, successors, self._logits(hidden, successors)

        first = Packing(self._candidates(before, frames.changed, condition.positions))
        hidden, successors, logits = predict(first)
        chance = tiles.scroll_chance(first.put(1 - logits[:, :REPLACE].softmax(1)[:, :1])[..., 0])
        active = Packing(first.mask | (chance > MIN_SCOUTED)[:, None])
        if not active.fixed and active.count > first.count:
            hidden, successors, logits = predict(active)
        shift = tiles.agreed_shifts(active.put(logits[:, :REPLACE].softmax(1)).view(*before.shape, REPLACE))
        shifted = tiles.read(scenery, active.frame, active.slot, self.shifts[active.take(shift.flatten(1))][:, None])
        replaced = later = self._replaced(shifted[:, 0], logits, successors)
        for _ in range(PASSES):
            after = active.put(self.memory.fingerprint(later)[:, None]).view_as(before)
            after = after.where(active.mask.view_as(before), before)
            stale = (tiles.neighbours(after - before, EARLIER, active.frame, active.slot) != 0).any(1, keepdim=True)
            again = Packing(stale)
            successors = self.memory.lookup(before, after, again.spread(active.frame), again.spread(active.slot))
            logits = self._logits(again.spread(hidden), successors)
            chosen = self._replaced(again.spread(shifted[:, 0]), logits, successors)
            later = again.put(chosen)[:, 0].where(stale, replaced)
        later = active.put_into(current.flatten(1, 2), later).view_as(current)
        later = self.cuts(cells, condition.overall, tiles.join(later))
        changed = Packing(tiles.changed(scenery, later).flatten(1).amax(1, keepdim=True) > 0, rounded=False)
        return later, changed.put_into(cells[:, None], summarise(changed.spread(later)))[:, 0]

    def loss(self, earlier: Tensor, scenery: Tensor, condition: TileCondition, later: Tensor, known: Tensor) -> Metrics:
        """Return the loss on a sample of tiles that favours changed ones. Only the `known` pixels of `later` count."""
        changed = tiles.changed(scenery, later.where(known, scenery))
        continues = ~self.cuts.detect(scenery, later)
        priority = changed + 0.1 * F.max_pool2d(changed, 5, 1, 2) + 0.005
        priority = priority.where(continues[:, None, None], 1e-6).flatten()
        spacing = priority.sum() / TRAINED_TILES
        places = (torch.arange(TRAINED_TILES, device=spacing.device) + torch.rand_like(spacing)) * spacing
        chosen = torch.searchsorted(priority.cumsum(0), places).clamp(max=len(priority) - 1)
        frame, cell = chosen // changed[0].numel(), chosen % changed[0].numel()
        weights = continues[frame] * spacing / priority[chosen]  # importance weights

        target, counts = (tiles.read(each, frame, cell, self.shifts[None, :1]) for each in (later, known))
        before, after = (self.memory.fingerprint(tiles.split(each)) for each in (scenery, later))
        successors = self.memory.lookup(before, after, frame, cell)
        (rows, columns), codes = self.layout[1:], successors.codes
        scrolls = tiles.scrolling(scenery, later, tiles.changed(scenery, later))
        scrolls = torch.cat([scrolls[frame, cell // columns], scrolls[frame, rows + cell % columns]], 1)
        # Penalise a shift unless the tile's row or column scrolls. A successor must fit strictly better than a shift.
        moving = Packing(scrolls.amax(1, keepdim=True) >= MIN_SCROLL, rounded=False)
        shifted = tiles.read(scenery, moving.spread(frame), moving.spread(cell), self.shifts[None, 1:])
        by_shift = moving.put(_differences(shifted, moving.spread(target), moving.spread(counts)), CELL**2)[:, 0]
        unmoved = torch.cat([tiles.read(scenery, frame, cell, self.shifts[None, :1]), self.memory.tiles[codes]], 1)
        by_stay, by_code = _differences(unmoved, target, counts).tensor_split([1], 1)
        by_shift, by_code = by_shift + CELL**2 * (scrolls < MIN_SCROLL), by_code + CELL**2 * (codes == 0) + 0.5
        errors = torch.cat([by_stay, by_shift, by_code], 1)
        if self.training:
            stayed, scrolled = errors[:, 0] == 0, (errors[:, 1:REPLACE] == 0).any(1)
            self.memory.add(successors.contexts, target[:, 0], weights * (stayed | ~scrolled), stayed)
        logits = self._logits(self._encode(_Frames.of(earlier, scenery), condition, frame, cell), successors)
        loss = logits.logsumexp(1) - logits.where(errors == errors.amin(1, keepdim=True), -1e4).logsumexp(1)
        return {"tile": TILE_WEIGHT * (weights * loss).sum() / len(priority)}

    def _candidates(self, fingerprints: Tensor, changed: Tensor, positions: Tensor) -> Tensor:
        """Return which tiles [B, R × C] may change. Most never do, and predicting them would take most of the time."""
        rows, columns = (
            (positions[..., axis, None] - CELL * (torch.arange(size, device=changed.device) + 0.5)).abs() < SPRITE_REACH
            for axis, size in enumerate(self.layout[1:])
        )
        stirred = (rows.float().mT @ columns.float() + F.max_pool2d(changed, 3, 1, 1)).flatten(1) > 0
        scouts = torch.arange(stirred.shape[1], device=changed.device) % SCOUT_SPACING == 0
        return stirred | scouts | (self.memory.leaving_rate(fingerprints.flatten(1)) > MIN_LEAVING_RATE)

    def _logits(self, hidden: Tensor, successors: Successors) -> Tensor:
        """Return the logits of staying, of each shift and of each successor."""
        logits, query = self.operation(hidden).float(), self.query(hidden).float()
        by_key, by_evidence = query[:, :KEY], query[:, KEY:]
        scores = (self.keys(successors.codes) * by_key[:, None]).sum(2) - 8
        scores = scores + (successors.evidence * (by_evidence + 0.5)[:, None]).sum(2)
        return torch.cat([logits[:, :REPLACE], (logits[:, REPLACE:] + scores).where(successors.codes > 0, -1e4)], 1)

    def _replaced(self, pixels: Tensor, logits: Tensor, successors: Successors) -> Tensor:
        """Return tiles [N, CELL²], with the likeliest successor in place of each one that likely changes."""
        chance, way = logits.softmax(1)[:, REPLACE:].sum(1, keepdim=True), logits[:, REPLACE:].argmax(1, keepdim=True)
        return self.memory.tiles[successors.codes.gather(1, way)[:, 0]].where(chance > MIN_CHANCE, pixels)

    def _encode(self, frames: _Frames, condition: TileCondition, frame: Tensor, cell: Tensor) -> Tensor:
        rows, columns = self.layout[1:]
        row, column = cell // columns, cell % columns
        pixels = frames.windows[frame, row, column].flatten(1)
        pixels = pixels - 0.8 * pixels.mean(1, keepdim=True)
        offsets = condition.positions[frame] - ((torch.stack([row, column], 1) + 0.5) * CELL)[:, None]
        distance, nearest = offsets.abs().sum(2).min(1)
        offset = offsets.gather(1, nearest[:, None, None].expand(-1, 1, 2))[:, 0].clamp(-40, 40)
        sprite = torch.cat([self.event(condition.events)[frame, nearest], embed.offset(offset.T).T], 1)
        by_row, by_column = self.scroll(frames.scrolls).chunk(2, 2)
        changed = tiles.neighbours(frames.changed, ((0, 0), *SIDES), frame, cell)
        hidden = self.pixels(pixels) + 4 * self.places(cell) + self.cause(sprite * (distance < 40)[:, None])
        hidden = hidden + self.frame(condition.overall)[frame] + self.changed(changed)
        return self.trunk(F.silu(hidden + by_row[frame, row] + by_column[frame, rows + column]))


def _differences(options: Tensor, target: Tensor, counts: Tensor) -> Tensor:
    """Return in how many of the pixels that `counts` marks each of the tiles [N, S, CELL²] differs from `target`."""
    return (options - target).abs_().sign_().mul_(counts.float()).sum(2)
