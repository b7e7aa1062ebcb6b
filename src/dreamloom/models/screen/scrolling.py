"""Scrolling scenery: measuring it between two frames, and deciding it for a whole frame."""

import torch
from torch import Tensor

from dreamloom.core.devices import constant
from dreamloom.models.screen.latent import BASE, CELL

SCROLL = 12  # the most pixels in a step
STEPS = [step for size in range(1, SCROLL + 1) for step in (-size, size)]
SHIFTS = [(0, 0), *((0, step) for step in STEPS), *((step, 0) for step in STEPS)]
LEADING_TILES = 2  # the surest ones, which decide whether a frame scrolls


def scrolling(before: Tensor, after: Tensor) -> Tensor:
    """Return how much better than standing still each shift explains each row and column of cells, [B, R + C, 24]."""
    found, both = [], brightness(torch.stack([before, after]))
    order = constant([SCROLL - step for step in (0, *STEPS)], both).long()
    for old, new in (both.unflatten(2, (-1, CELL)).mean(3), both.mT.unflatten(2, (-1, CELL)).mean(3)):
        wrapped = old[..., torch.arange(-SCROLL, old.shape[2] + SCROLL, device=old.device) % old.shape[2]]
        errors = (wrapped.unfold(2, old.shape[2], 1) - new[:, :, None]).abs().mean(3)[..., order]
        found.append(3 * ((errors[..., :1] - errors[..., 1:]) / (errors[..., :1] + errors[..., 1:] + 1e-4)).relu())
    return torch.cat(found, 1)


def agreed_shifts(chances: Tensor) -> Tensor:
    """Return each tile's place in `SHIFTS`, from the probabilities [B, R, C, shifts].

    Tiles that chose alone would tear the picture. So a frame scrolls or does not, and a row has one shift.
    """
    stay, shifts = chances[..., 0], chances[..., 1:]
    moves, by_row = shifts.sum(3), shifts.mean(2, keepdim=True)
    leading = moves.flatten(1).topk(min(LEADING_TILES, moves.shape[1] * moves.shape[2]), 1).values
    scrolls = leading.mean(1)[:, None, None]
    overall = by_row.mean(1, keepdim=True)
    across, down = (by_row + overall)[..., : len(STEPS)], 2 * overall.expand_as(by_row)[..., len(STEPS) :]
    shift = 1 + torch.cat([across, down], 3).argmax(3)
    return (shift * ((scrolls > 0.5) & (2 * moves > scrolls * (stay + moves)))).flatten()


def brightness(planes: Tensor) -> Tensor:
    """Return one number for each colour, from 0 to about 3. The unequal weights keep most colours apart."""
    high = (planes * (1 / BASE)).floor()
    return (planes - (BASE - 1.7) * high + (0.6 - 1.7 * BASE) * (high * (1 / BASE)).floor()) / BASE
