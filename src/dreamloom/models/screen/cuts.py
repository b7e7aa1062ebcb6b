"""*Cuts*, in which much of the scenery changes at once: another room, another level, or a flash."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.models.screen import embed, tiles
from dreamloom.models.screen.latent import CELL, ScreenLayout
from dreamloom.models.screen.packing import Packing
from dreamloom.nn.blocks import masked_mean, mlp

SCENES = 16  # stored pictures of the scenery after a cut
CUT_SHARE, UNEXPLAINED_SHARE = 0.2, 0.15  # In a cut, more cells than this change, and match no shift.
SHIFTED_ERROR = 0.7  # It is scrolling if a shift of the whole frame leaves less than this share of the change.
MISMATCH = 0.25  # the most cells that differ from a stored scene after a cut to it, relative to those that changed
SAMPLE = 9  # Only every ninth cell is read or compared.
KEPT_RATE = 0.15  # A cell that changes in fewer of the cuts to a scene, as a score does, is kept.
USE_DECAY, RATE_DECAY = 0.998, 0.8
WIDTH = 48


class Cuts(nn.Module):
    """Predicts one cut for the frame, and copies a stored scene. A choice for each tile would mix several scenes."""

    stored_pictures = "whole scenes and tiles of them"

    def __init__(self, layout: ScreenLayout, features: int) -> None:
        super().__init__()
        self.layout, count = layout, layout.rows * layout.columns
        inputs = features + 4 * len(range(0, count, SAMPLE))
        self.network = nn.Sequential(mlp(inputs, WIDTH, 2), nn.Linear(WIDTH, SCENES))
        self.planes = nn.Buffer(torch.zeros(SCENES, *layout.plane))
        self.cells = nn.Buffer(torch.full((SCENES, count), -1.0))
        self.rates = nn.Buffer(torch.zeros(SCENES, count))  # how often each cell changes in a cut to each scene
        self.uses = nn.Buffer(torch.zeros(SCENES))
        self.shifts = nn.Buffer(torch.tensor(tiles.SHIFTS), persistent=False)

    def forward(self, cells: Tensor, condition: Tensor, otherwise: Tensor) -> Tensor:
        """Return the planes after a step from `cells`: a scene where a cut is likely, and else `otherwise`."""
        logits = self._logits(cells, condition)
        scene, cut = logits.argmax(1), logits.logsumexp(1, keepdim=True) > 0
        drawn = ((self.rates[scene] > KEPT_RATE) & cut).view(-1, self.layout.rows, 1, self.layout.columns, 1)
        return self.planes[scene].where(drawn.expand(-1, -1, CELL, -1, CELL).reshape(otherwise.shape), otherwise)

    def loss(self, cells: Tensor, condition: Tensor, later: Tensor, counted: Tensor) -> Tensor:
        """Return the cross-entropy over no cut and the stored scenes. A cut to any other scene counts as no cut."""
        targets = self._targets(cells, later) * counted[:, None]
        if self.training:
            self.uses.mul_(USE_DECAY).add_(targets.sum(0))
        logits, classes = F.pad(self._logits(cells, condition), (1, 0)), F.pad(targets, (1, 0), value=0.5).argmax(1)
        return masked_mean(F.cross_entropy(logits, classes, reduction="none"), counted)

    def priority(self, cells: Tensor, later: Tensor) -> Tensor:
        """Return each step's share of changed cells, plus 1 if it may be a cut to a scene that is not stored."""
        change = (cells != later).flatten(1).float().mean(1)
        return change + (change > CUT_SHARE) * (1 - self._targets(cells, later).sum(1))

    def store(self, planes: Tensor, cells: Tensor, later_planes: Tensor, later: Tensor) -> None:
        """Update the stored scenes with the cut of the highest priority. A new scene replaces the least used one."""
        priority, step = (self.priority(cells, later) * self.detect(planes, later_planes)).max(0, keepdim=True)
        known, scene = self._targets(cells[step], later[step]).max(1)
        is_cut = priority > CUT_SHARE
        is_new = is_cut & (known == 0)
        scene = self.uses.argmin(0, keepdim=True).where(is_new, scene)
        entries = later_planes[step], later[step].flatten(1), is_new.float()
        for table, entry in zip((self.planes, self.cells, self.uses), entries, strict=True):
            table[scene] = entry.where(is_new, table[scene])
        changed = tiles.changed(planes[step], later_planes[step]).flatten(1)
        self.rates[scene] = self.rates[scene].lerp(changed, is_cut * (1 - RATE_DECAY * known))

    def detect(self, planes: Tensor, later: Tensor) -> Tensor:
        """Return whether each step [B] between two planes is a cut: a large change that no scrolling explains."""
        changed = tiles.changed(planes, later).flatten(1)
        large = Packing((changed.mean(1, keepdim=True) > CUT_SHARE).expand_as(changed[:, ::SAMPLE]))
        frame, cell = large.frame, SAMPLE * large.slot
        shifted = tiles.read(planes, frame, cell, self.shifts[None])
        wrong = shifted != tiles.read(later, frame, cell, self.shifts[None, :1])
        errors = large.put(wrong.sum(2).float())
        unexplained, overall = (errors.amin(2) > CELL // 2).float().mean(1), errors.sum(1)
        return (unexplained > UNEXPLAINED_SHARE) & (overall.amin(1) > SHIFTED_ERROR * overall[:, 0])

    def _logits(self, cells: Tensor, condition: Tensor) -> Tensor:
        """Return the logits of a cut to each scene. That of no cut is 0."""
        seen = embed.cells(cells.flatten(1)[:, ::SAMPLE].T.contiguous()).T
        return (self.network(torch.cat([condition, seen], 1)).float() - 7).where(self.uses > 0, -1e4)

    def _targets(self, cells: Tensor, later: Tensor) -> Tensor:
        """Return [B, SCENES], with a one where a step cuts to a stored scene."""
        change = (cells != later).flatten(1).float().mean(1, keepdim=True)
        large = Packing(change > CUT_SHARE)
        mismatch, scene = (large.spread(later).flatten(1)[:, None] != self.cells).float().mean(2).min(1, keepdim=True)
        numbers = torch.arange(SCENES, device=scene.device)
        return large.put(((numbers == scene) & (mismatch < MISMATCH * large.spread(change))).float())[:, 0]
