"""A world model for a screen of objects."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Length, Parts, Positive, Weight
from dreamloom.core.interfaces import Batch, Metrics, Prediction
from dreamloom.core.spec import Spec
from dreamloom.models.objects import latent
from dreamloom.models.objects.latent import CHANGE_UNITS, CHANNELS, POSITION, POSITION_UNIT, PRESENT
from dreamloom.nn.blocks import mlp, normal_cdf
from dreamloom.nn.distributions import sample_class
from dreamloom.nn.outcomes import RewardTerminationHead, split_between

_POSITIVE_MOVES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20, 22, 24)
MOVES = (*(-pixels for pixels in reversed(_POSITIVE_MOVES)), 0, *_POSITIVE_MOVES)
ABSENT, MOVED, PLACED = range(3)
# Output sizes per slot: transition type, move along y and x, change of shape, and the whole state if PLACED.
OUTPUTS = (3, 2 * len(MOVES), 4, CHANNELS - 1)
SHAPE_WEIGHT = 0.3
ACTION_GAIN = 3.0  # Without it, the effect of actions is learnt slowly among hundreds of other inputs.


class ObjectWorldModel(nn.Module):
    """Predicts whether each object vanishes, moves or is placed anew. The scenery is copied unchanged.

    A move is categorical over whole pixels, since regression averages a bounce with a miss and its errors add up.

    Args:
        context: The frames of context.
        width: The width of the MLP trunk.
        depth: Its hidden layers.
        context_noise: The mean noise on the context in training. For positions, the unit is 4 pixels.
        temperature: The sampling temperature of the moves. At 1, model error adds noise that hinders policy learning.
            Near 0, the policy exploits pixel-exact predictions that fail in the real game.
    """

    latent_format = "objects"

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        context: Length = 4,
        width: Length = 256,
        depth: Parts = 3,
        context_noise: Weight = 0.05,
        temperature: Positive = 0.6,
    ) -> None:
        super().__init__()
        self.context, self.slots = context, latent_shape[0] - 1
        self.context_noise, self.temperature = context_noise, temperature
        self.noise_shape = (3, self.slots)
        self.trunk = mlp(latent.feature_size(latent_shape, context) + context * spec.action.width, width, depth)
        self.head = nn.Linear(width, sum(OUTPUTS) * self.slots)
        self.outcome = RewardTerminationHead(width + 6 * self.slots, max(width // 2, 1))
        self.moves = nn.Buffer(torch.tensor(MOVES) / POSITION_UNIT, persistent=False)
        self.units = nn.Buffer(torch.tensor(CHANGE_UNITS)[:, None, None], persistent=False)
        self.low = nn.Buffer(torch.full((CHANNELS - 1, self.slots, 1), math.inf))
        self.high = nn.Buffer(torch.full((CHANNELS - 1, self.slots, 1), -math.inf))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return the loss on the last transition of sequences of `context` + 1 frames."""
        context = batch.latents[:, :-1]
        if self.training and self.context_noise:  # Noise augmentation, against memorising frames.
            level = 2 * self.context_noise * torch.rand_like(context[:, :1, :1, :1]) * F.pad(self.units.ravel(), (1, 0))
            context = torch.addcmul(context, torch.randn_like(context), level * context[..., PRESENT])
        features, seen, (type_logits, moves, reshaping, placement) = self._forward(context, batch.actions)
        target = latent.batch_last(batch.latents[:, -1:])[0]
        present, move = target[PRESENT] > 0, target[POSITION] - seen[POSITION]
        if self.training:
            self.low.copy_(self.low.minimum(target[1:].where(present, math.inf).amin(2, keepdim=True)))
            self.high.copy_(self.high.maximum(target[1:].where(present, -math.inf).amax(2, keepdim=True)))
        moved = present & (seen[PRESENT] > 0) & (move.abs().amax(0) < self.moves[-1] + 2 / POSITION_UNIT)
        placed, reshaped = present & ~moved, (target[3:] - seen[3:]) / self.units[2:]
        pair, weights = split_between(self.moves, move, 0)
        terms = {
            "fate": -type_logits.float().log_softmax(0).gather(0, MOVED * moved + PLACED * placed),
            "move": -0.5 * moves.float().log_softmax(0).gather(0, pair) * weights * moved,
            "shape": SHAPE_WEIGHT * F.smooth_l1_loss(reshaping.float(), reshaped, reduction="none", beta=0.3) * moved,
            "place": F.smooth_l1_loss(placement.float(), target[1:], reduction="none", beta=0.05) * placed,
        }
        terms = {name: term.sum() / len(context) for name, term in terms.items()}
        terms |= self.outcome.loss(_outcome_input(features, moved, placed, move, reshaped), batch)
        return torch.stack(list(terms.values())).sum(), terms

    def predict(
        self, latents: Tensor, actions: Tensor, sample_reward: bool = False, noise: Tensor | None = None
    ) -> Prediction:
        """Sample the next step from `context` latents [B, T, N, C] and the action taken at each [B, T, A]."""
        features, seen, (type_logits, moves, reshaping, placement) = self._forward(latents, actions)
        uniform = torch.rand_like(seen[:3]) if noise is None else normal_cdf(noise.permute(1, 2, 0))
        transition_type = sample_class(type_logits, uniform[0])
        # A slot that was never filled in training stays absent, and an object that is not in the context cannot move.
        present = ((transition_type != ABSENT) & (self.low[:1] <= self.high[:1])).float()
        moved = present * (transition_type == MOVED) * seen[PRESENT]
        move = self._refine_move(sample_class(moves / self.temperature, uniform[1:]), moves)
        rows = placement.float().lerp(seen[1:] + torch.cat([move, reshaping * self.units[2:]]), moved)
        rows = torch.cat([present, rows.minimum(self.high).maximum(self.low).nan_to_num(0, 0, 0) * present])
        outcome = self.outcome.predict(_outcome_input(features, moved, present - moved, move, reshaping), sample_reward)
        return Prediction(torch.cat([rows.permute(2, 1, 0), latents[:, -1, -1:]], 1), *outcome)

    def _forward(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the trunk's features [B, width], and the last seen states and the `OUTPUTS`, each [..., slots, B]."""
        inputs, seen = latent.object_features(latents)
        features = self.trunk(torch.cat([inputs, ACTION_GAIN * actions.flatten(1).T]).T)
        outputs = torch.addmm(self.head.bias[:, None], self.head.weight, features.T)
        type_logits, moves, *rest = outputs.unflatten(0, (-1, self.slots)).split(OUTPUTS)
        return features, seen, [type_logits, moves.unflatten(0, (-1, 2)), *rest]

    def _refine_move(self, choice: Tensor, logits: Tensor) -> Tensor:
        """Return the expected move over the sampled bin and its neighbours, rounded to a box centre's half pixel."""
        near = torch.stack([choice - 1, choice, choice + 1]).clamp(0, len(MOVES) - 1)
        move = (logits.gather(0, near).float().softmax(0) * self.moves[near]).sum(0)
        return (move * (2 * POSITION_UNIT)).round() / (2 * POSITION_UNIT)


def _outcome_input(features: Tensor, moved: Tensor, placed: Tensor, move: Tensor, reshaped: Tensor) -> Tensor:
    """Return the reward head's input. It includes the transition, so the reward matches the sampled frame."""
    events = torch.cat([moved, placed, move * moved * (POSITION_UNIT / 4), reshaped[:2] * moved])
    return torch.cat([features, events.flatten(0, 1).to(features.dtype).T.contiguous()], 1)
