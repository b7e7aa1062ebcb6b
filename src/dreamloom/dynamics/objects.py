"""A world model for a screen of objects."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Metrics
from dreamloom.core.spec import Spec
from dreamloom.core.typed import Count, Positive, Weight
from dreamloom.data.windows import Window
from dreamloom.dynamics.outcomes import OutcomeHead
from dreamloom.dynamics.rollouts import Prediction
from dreamloom.dynamics.world_model import ACTION_GAIN
from dreamloom.nn.blocks import mlp
from dreamloom.nn.objects import CHANGE_UNITS, CHANNELS, PLACE, PLACE_UNIT, PRESENT, feature_size, read_objects

_FORWARD = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20, 22, 24)
MOVES = (*(-pixels for pixels in reversed(_FORWARD)), 0, *_FORWARD)
ABSENT, MOVED, PLACED = range(3)
# For each slot: its fate, its move along y and x, the change of its shape, and all of it if it is placed anew.
OUTPUTS = (3, 2 * len(MOVES), 4, CHANNELS - 1)
SHAPE_WEIGHT = 0.3


class ObjectWorldModel(nn.Module):
    """Each object vanishes, moves or is placed anew, and a move is a choice among whole numbers of pixels.

    A regression averages a bounce with a miss, and its small errors in speed add up. A choice stays sharp and exact.
    Most of the model's doubt is its own and not the game's, so moves are drawn at a low `temperature`.
    The scenery is carried along unchanged.
    """

    moves: Tensor
    units: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        context: Count = 4,
        width: Count = 256,
        depth: Count = 3,
        context_noise: Weight = 0.05,
        temperature: Positive = 0.3,
    ) -> None:
        super().__init__()
        self.context, self.slots = context, latent_shape[0] - 1
        self.context_noise, self.temperature = context_noise, temperature
        self.noise_shape = (3, self.slots)
        self.trunk = mlp(feature_size(latent_shape, context) + context * spec.action.width, width, depth)
        self.head = nn.Linear(width, sum(OUTPUTS) * self.slots)
        self.outcome = OutcomeHead(width + 6 * self.slots, max(width // 2, 1), "silu")
        self.register_buffer("moves", torch.tensor(MOVES) / PLACE_UNIT, persistent=False)
        self.register_buffer("units", torch.tensor(CHANGE_UNITS), persistent=False)
        self.register_buffer("low", torch.full((CHANNELS - 1, self.slots), math.inf))
        self.register_buffer("high", torch.full((CHANNELS - 1, self.slots), -math.inf))

    def loss(self, window: Window) -> tuple[Tensor, Metrics]:
        """Learn the last transition of windows of `context` + 1 frames."""
        context = window.latents[:, :-1]
        if self.training and self.context_noise:  # It keeps the model from knowing a frame by heart.
            level = 2 * self.context_noise * torch.rand_like(context[:, :1, :1, :1]) * F.pad(self.units, (1, 0))
            context = torch.addcmul(context, torch.randn_like(context), level * context[..., PRESENT])
        features, seen, (fates, moves, reshaping, anew) = self._read(context, window.actions)
        target = window.latents[:, -1, :-1].mT
        present, move = target[:, PRESENT] > 0, target[:, PLACE] - seen[:, PLACE]
        if self.training:
            self.low.copy_(self.low.minimum(target[:, 1:].where(present, math.inf).amin(0)))
            self.high.copy_(self.high.maximum(target[:, 1:].where(present, -math.inf).amax(0)))
        moved = present & (seen[:, PRESENT] > 0) & (move.abs().amax(1, keepdim=True) < self.moves[-1] + 2 / PLACE_UNIT)
        placed, reshaped = present & ~moved, (target[:, 3:] - seen[:, 3:]) / self.units[2:, None]
        terms = {
            "fate": -fates.log_softmax(1).gather(1, MOVED * moved + PLACED * placed),
            "move": 0.5 * self._surprise(moves, move) * moved,
            "shape": SHAPE_WEIGHT * F.smooth_l1_loss(reshaping, reshaped, reduction="none", beta=0.3) * moved,
            "place": F.smooth_l1_loss(anew, target[:, 1:], reduction="none", beta=0.05) * placed,
        }
        terms = {name: term.sum() / len(term) for name, term in terms.items()}
        terms |= self.outcome.loss(_events(features, moved, placed, move, reshaped), window)
        return torch.stack(list(terms.values())).sum(), terms

    def predict(
        self, latents: Tensor, actions: Tensor, sample_reward: bool = False, noise: Tensor | None = None
    ) -> Prediction:
        """Sample what follows `context` latents [B, T, N, C], given the action taken at each of them [B, T, A]."""
        features, seen, (fates, moves, reshaping, anew) = self._read(latents, actions)
        luck = torch.rand_like(fates) if noise is None else (1 + (noise / math.sqrt(2)).erf()) / 2
        fate = _draw(fates[:, None], luck[:, :1])
        # What has never been seen stays absent, and what is not in sight cannot move.
        present = (fate != ABSENT) & (self.low[0] <= self.high[0])
        moved = present & (fate == MOVED) & (seen[:, PRESENT] > 0)
        move = self.moves[_draw(moves / self.temperature, luck[:, 1:])]
        rows = (seen[:, 1:] + torch.cat([move, reshaping * self.units[2:, None]], 1)).where(moved, anew)
        rows = torch.cat([present.float(), rows.minimum(self.high).maximum(self.low).where(present, 0)], 1)
        outcome = self.outcome.predict(_events(features, moved, present & ~moved, move, reshaping), sample_reward)
        return Prediction(torch.cat([rows.mT, latents[:, -1, -1:]], 1), *outcome)

    def simulate(self, latents: Tensor, actions: Tensor) -> Prediction:
        """For those who play in the model. A learner is better served by the expected reward, which has less noise."""
        return self.predict(latents, actions, sample_reward=True)

    def _read(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        objects = read_objects(latents)
        features = self.trunk(torch.cat([objects.features, ACTION_GAIN * actions.flatten(1)], 1))
        fates, moves, *rest = self.head(features).unflatten(1, (-1, self.slots)).split(OUTPUTS, 1)
        return features, objects.last_seen, [each.float() for each in (fates, moves.unflatten(1, (2, -1)), *rest)]

    def _surprise(self, logits: Tensor, move: Tensor) -> Tensor:
        """A move between two choices is shared between them."""
        move = move.clamp(self.moves[0], self.moves[-1])[:, :, None].contiguous()
        above = torch.bucketize(move, self.moves).clamp(1, len(MOVES) - 1)
        share = (move - self.moves[above - 1]) / (self.moves[above] - self.moves[above - 1])
        log_probs = F.log_softmax(logits, 2).gather(2, torch.cat([above - 1, above], 2))
        return -log_probs[:, :, :1].lerp(log_probs[:, :, 1:], share)[:, :, 0]


def _draw(logits: Tensor, luck: Tensor) -> Tensor:
    """From [B, X, choices, slots] and uniform numbers [B, X, slots], by the inverse CDF."""
    below = logits.softmax(2).cumsum(2)[:, :, :-1]
    return (luck[:, :, None] - below).clamp_(min=0).ceil_().sum(2).long()  # Several times as fast as counting booleans.


def _events(features: Tensor, moved: Tensor, placed: Tensor, move: Tensor, reshaped: Tensor) -> Tensor:
    """The reward is told from what happened, so that it agrees with the frame that was sampled."""
    events = torch.cat([moved, placed, move * moved * (PLACE_UNIT / 4), reshaped[:, :2] * moved], 1)
    return torch.cat([features, events.flatten(1).to(features.dtype)], 1)
