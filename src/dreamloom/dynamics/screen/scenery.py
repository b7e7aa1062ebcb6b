"""The dynamics of the scenery's pixels. Each *tile*, the pixels of one cell, stays, scrolls or is replaced."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Metrics
from dreamloom.nn.blocks import mlp, zeroed
from dreamloom.nn.packing import Packing
from dreamloom.nn.screen import BASE, CELL, SPOT_REACH, ScreenLayout
from dreamloom.nn.tracks import OFFSET_FEATURES, digits, offset_features

SCROLL = 12  # the most pixels in a step
_STEPS = [step for size in range(1, SCROLL + 1) for step in (-size, size)]
SHIFTS = [(0, 0), *((0, step) for step in _STEPS), *((step, 0) for step in _STEPS)]
REPLACE = len(SHIFTS)  # the last operation
CODES, CODE = 2048, 48  # stored tiles, and the width of their keys
MAX_VOTES = 8
MARGIN = (4, 8)  # pixels that are read around a tile
TRAINED_TILES = 256  # in each update
WIDTH, CAUSE = 96, 32


class Causes(NamedTuple):
    """What the sprites did in the step of each of B frames."""

    positions: Tensor  # [B, K, 2], far away for an unused slot
    events: Tensor  # [B, K, E]
    summary: Tensor  # [B, S]
    reward: Tensor  # [B]


def summarise(scenery: Tensor) -> Tensor:
    """Return the cells of planes [B, H, W], as the encoder computes them."""
    reach, inner = SPOT_REACH, slice(SPOT_REACH, -SPOT_REACH)
    own = scenery[:, inner, inner]
    spots = (own != scenery[:, : -2 * reach, inner]) & (own != scenery[:, 2 * reach :, inner])
    spots = spots & (own != scenery[:, inner, : -2 * reach]) & (own != scenery[:, inner, 2 * reach :])
    planes = torch.cat([digits(scenery)[:, :3], F.pad(spots.float(), (reach,) * 4)[:, None] * CELL**2], 1)
    means = F.avg_pool2d(planes, CELL).floor().clamp(max=BASE - 1)
    return sum((means[:, place] * BASE**place for place in range(1, 4)), means[:, 0])


def scrolling(before: Tensor, after: Tensor) -> Tensor:
    """Return how much better than standing still each shift explains each row and column of cells, [B, R + C, 24]."""
    found, both = [], _brightness(torch.stack([before, after]))
    order = [SCROLL - step for step in (0, *_STEPS)]
    for old, new in (both.unflatten(2, (-1, CELL)).mean(3), both.mT.unflatten(2, (-1, CELL)).mean(3)):
        wrapped = old[..., torch.arange(-SCROLL, old.shape[2] + SCROLL, device=old.device) % old.shape[2]]
        errors = (wrapped.unfold(2, old.shape[2], 1) - new[:, :, None]).abs().mean(3)[..., order]
        found.append(3 * ((errors[..., :1] - errors[..., 1:]) / (errors[..., :1] + errors[..., 1:] + 1e-4)).relu())
    return torch.cat(found, 1)


class SceneryDynamics(nn.Module):
    """Replacements come from a hash table of tiles, in which each place holds the tile that most often asks for it."""

    tiles: Tensor
    votes: Tensor
    shifts: Tensor
    multipliers: Tensor

    def __init__(self, layout: ScreenLayout, event: int, summary: int) -> None:
        super().__init__()
        self.layout = layout
        window = (CELL + 2 * MARGIN[0]) * (CELL + 2 * MARGIN[1])
        self.pixels, self.places = nn.Linear(window, WIDTH), zeroed(nn.Embedding(layout.rows * layout.columns, WIDTH))
        self.scroll, self.frame = (
            nn.Linear(len(_STEPS), 2 * WIDTH, bias=False),
            nn.Linear(summary + 2, WIDTH, bias=False),
        )
        self.event, self.cause = nn.Linear(event, CAUSE), nn.Linear(CAUSE + OFFSET_FEATURES, WIDTH, bias=False)
        self.trunk = mlp(WIDTH, WIDTH, 2)
        self.operation = nn.Linear(WIDTH, REPLACE + 1)
        self.operation.bias.data[0] = 8
        self.code = nn.Sequential(nn.Linear(WIDTH, CODE), nn.Linear(CODE, CODES))
        self.register_buffer("tiles", torch.zeros(CODES, CELL**2))
        self.register_buffer("votes", torch.zeros(CODES))
        self.register_buffer("shifts", torch.tensor(SHIFTS), persistent=False)
        self.register_buffer("multipliers", (torch.arange(CELL**2) + 17) ** 5 % 1_000_003, persistent=False)

    def forward(self, scenery: Tensor, scroll: Tensor, causes: Causes) -> Tensor:
        """Return the likeliest next planes [B, H, W]. Sampling each tile would tear a scrolling picture."""
        rows, columns = self.layout[1:]
        everywhere = Packing(torch.ones_like(scenery[:, ::CELL, ::CELL], dtype=torch.bool).flatten(1))
        hidden = self._read(scenery, scroll, causes, everywhere.frame, everywhere.slot)
        operation = self.operation(hidden).argmax(1)
        shift = self.shifts[operation.clamp(max=REPLACE - 1)]
        tiles = self._tiles(scenery, everywhere.frame, everywhere.slot, shift[:, None])[:, 0]
        replaced = Packing((operation == REPLACE)[None])
        code = self.code(replaced.take(hidden[None])).where(self.votes > 0, -1e4).argmax(1)
        tiles = replaced.put(self.tiles[code])[0].where(operation[:, None] == REPLACE, tiles)
        return tiles.view(-1, rows, columns, CELL, CELL).transpose(2, 3).reshape(-1, *self.layout.plane)

    def loss(self, scenery: Tensor, scroll: Tensor, causes: Causes, later: Tensor, known: Tensor) -> Metrics:
        """Train on a sample of tiles that favours those that change. `known` masks the pixels of `later` that count."""
        changed = F.max_pool2d(((scenery != later) & known).float(), CELL)
        priority = (changed + 0.1 * F.max_pool2d(changed, 5, 1, 2) + 0.005).flatten()
        chosen = torch.searchsorted(
            priority.cumsum(0), torch.rand_like(priority[:1].expand(TRAINED_TILES)) * priority.sum()
        )
        chosen = chosen.clamp(max=len(priority) - 1)
        frame, cell = chosen // changed[0].numel(), chosen % changed[0].numel()
        target, counts = (self._tiles(each, frame, cell, self.shifts[None, :1]) for each in (later, known))
        errors = ((self._tiles(scenery, frame, cell, self.shifts[None]) != target) & counts).sum(2)
        code = (target[:, 0].long() * self.multipliers).sum(1) % (CODES - 1) + 1
        if self.training:
            self._vote(code * (errors.amin(1) > 0), target[:, 0])
        is_stored = (self.tiles[code] == target[:, 0]).all(1) & (errors[:, 0] > 0)
        errors = torch.cat([errors, (CELL**2 + 1) * ~is_stored[:, None]], 1)
        hidden = self._read(scenery, scroll, causes, frame, cell)
        logits = self.operation(hidden).float()
        surprise = logits.logsumexp(1) - logits.where(errors == errors.amin(1, keepdim=True), -1e4).logsumexp(1)
        stored = Packing(is_stored[None])
        wrong = F.cross_entropy(self.code(stored.take(hidden[None])).float(), stored.take(code[None]), reduction="none")
        # Weights undo the sampling, and are scaled so that a change has about the same weight in any game.
        weights = 1 / priority[chosen]
        return {
            "tile": (weights * surprise).sum() / weights.sum() * 20,
            "tile_code": (wrong * stored.valid).sum() / (stored.valid.sum() + 8) * 0.2,
        }

    def _vote(self, code: Tensor, tiles: Tensor) -> None:
        """Keep each place's majority tile (Boyer and Moore, 1981). Code 0 takes the tiles that need no place."""
        self.votes.index_add_(0, code, 2.0 * (self.tiles[code] == tiles).all(1) - 1)
        vacant = code * (self.votes[code] <= 0)
        self.tiles[vacant], self.votes[vacant] = tiles, 1.0
        self.votes.clamp_(max=MAX_VOTES)[0] = 0

    def _read(self, scenery: Tensor, scroll: Tensor, causes: Causes, frame: Tensor, cell: Tensor) -> Tensor:
        rows, columns = self.layout[1:]
        row, column = cell // columns, cell % columns
        padded = F.pad(_brightness(scenery), (MARGIN[1], MARGIN[1], MARGIN[0], MARGIN[0]))
        windows = padded.unfold(1, CELL + 2 * MARGIN[0], CELL).unfold(2, CELL + 2 * MARGIN[1], CELL)
        pixels = windows[frame, row, column].flatten(1)
        pixels = pixels - 0.8 * pixels.mean(1, keepdim=True)
        offsets = causes.positions[frame] - ((torch.stack([row, column], 1) + 0.5) * CELL)[:, None]
        distance, nearest = offsets.abs().sum(2).min(1)
        offset = offsets.gather(1, nearest[:, None, None].expand(-1, 1, 2))[:, 0].clamp(-40, 40)
        cause = torch.cat([self.event(causes.events)[frame, nearest], offset_features(offset.T).T], 1)
        reward = 4 * torch.stack([causes.reward.sign(), (causes.reward != 0).float()], 1)
        whole = self.frame(torch.cat([F.layer_norm(causes.summary, causes.summary.shape[1:]) / 2, reward], 1))
        by_row, by_column = self.scroll(scroll).chunk(2, 2)
        hidden = self.pixels(pixels) + 4 * self.places(cell) + self.cause(cause * (distance < 40)[:, None])
        return self.trunk(F.silu(hidden + whole[frame] + by_row[frame, row] + by_column[frame, rows + column]))

    def _tiles(self, planes: Tensor, frame: Tensor, cell: Tensor, shifts: Tensor) -> Tensor:
        """Return the pixels [N, S, CELL²] that `shifts` [N, S, 2] bring to N cells. The screen wraps around."""
        (height, width), steps = self.layout.plane, torch.arange(CELL, device=cell.device)
        y = ((cell // self.layout.columns * CELL)[:, None] - shifts[..., 0])[..., None] + steps
        x = ((cell % self.layout.columns * CELL)[:, None] - shifts[..., 1])[..., None] + steps
        index = ((frame[:, None, None] * height + y % height) * width)[..., None] + (x % width)[..., None, :]
        return planes.flatten().index_select(0, index.flatten()).view(*index.shape[:2], CELL**2)


def _brightness(planes: Tensor) -> Tensor:
    """Return one number for each colour, from 0 to about 3. The unequal weights keep most colours apart."""
    high = (planes * (1 / BASE)).floor()
    return (planes - (BASE - 1.7) * high + (0.6 - 1.7 * BASE) * (high * (1 / BASE)).floor()) / BASE
