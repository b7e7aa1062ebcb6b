"""The dynamics of sprites: one network, shared by all tracks, predicts each one's next step and the new sprites."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.devices import constant
from dreamloom.core.interfaces import Metrics
from dreamloom.models.screen import embed
from dreamloom.models.screen.heads import KEY, NEAR, REACH, CellHead, MoveHead, PrototypeHead, move_class
from dreamloom.models.screen.latent import POSITION, PROTOTYPE, PROTOTYPES, SHAPE, SOURCE
from dreamloom.models.screen.packing import Packing, occupied, used_slots
from dreamloom.models.screen.tracks import HIDDEN, HISTORY, LAST_MOVE, LAST_PROTOTYPE, VIEW, ScreenFeatures
from dreamloom.nn.blocks import mlp, normalised, zeroed
from dreamloom.nn.distributions import sample_class

NEIGHBOURS = 2
NEIGHBOUR_FEATURES = embed.SHAPE_SIZE + 3  # with its last step
BIRTHS = 4  # the most new sprites in a step
PARENT_REACH = 16  # pixels. A new sprite with no track this near comes from a *zone* of the screen.
EVENT = 64  # features of what happened to a sprite
DRAWS = 4  # uniform numbers for each track or birth
ACTION_GAIN = 2.0
MAX_WEIGHT = 4  # Each of n sprites has the loss weight min(1, 4 / n), so that the player and the reward still count.


class TrackEncoding(NamedTuple):
    """The network's features of B frames, which have M tracks in all."""

    packing: Packing
    tracks: Tensor  # [TRACK, M]
    hidden: Tensor  # [M, width]
    context: Tensor  # [B, width]
    is_player: Tensor  # [M]
    near: Tensor  # [M, NEAR²], flat indices into the batch's cells
    view: Tensor  # [B, VIEW²], the same around the player


class SpriteEvents(NamedTuple):
    """Features of the transition that was sampled or observed, from which rewards and scenery are predicted."""

    tracks: Tensor  # [M, EVENT]
    summary: Tensor  # [B, width + EVENT]


class SpriteDynamics(nn.Module):
    """Predicts whether each track stays visible, its next prototype and its move, and the *births* of new sprites.

    A track's input includes its nearest neighbours, its offset from the player and the cells around it.
    """

    def __init__(self, height: int, width: int, action_width: int, size: int, depth: int, input_noise: float) -> None:
        super().__init__()
        self.screen, self.input_noise = (height, width), input_noise
        inputs = embed.TRACK_SIZE + 1 + embed.RELATION_SIZE + 4 * NEAR**2
        self.inputs = nn.Linear(inputs + NEIGHBOURS * (NEIGHBOUR_FEATURES + embed.RELATION_SIZE), size)
        self.looks = zeroed(nn.Embedding(2 * PROTOTYPES, size))  # the present prototype, and the previous one
        actions = (HISTORY + 1) * action_width
        self.actions = nn.Linear(actions, size, bias=False)
        self.context = mlp(2 * size + actions + embed.SCENERY_SIZE, size, 1)
        self.broadcast = nn.Linear(size, size, bias=False)
        self.layers = nn.ModuleList(nn.Linear(size, size) for _ in range(max(depth - 1, 1)))
        self.keys, self.shape_keys = zeroed(nn.Embedding(PROTOTYPES, KEY + 1)), nn.Linear(embed.SHAPE_SIZE, KEY + 1)
        # `fate` gives the logits of staying visible and of being the parent of a new sprite.
        self.fate, self.look, self.move = nn.Linear(size, 2), PrototypeHead(size), MoveHead(size)

        grid = [math.ceil(side / (2 * REACH)) for side in self.screen]
        centres = ((torch.arange(count) + 0.5) * side // count for count, side in zip(grid, self.screen, strict=True))
        self.zones = nn.Buffer(torch.cartesian_prod(*centres), persistent=False)
        self.births = nn.Sequential(mlp(size, size, 1), nn.Linear(size, BIRTHS + 1 + len(self.zones)))
        self.zone_codes = nn.Embedding(len(self.zones), size)
        self.child = mlp(2 * size, size, 1)
        self.child_look, self.child_move = PrototypeHead(size), MoveHead(size)

        self.event, self.event_looks = nn.Linear(size + 4, EVENT), zeroed(nn.Embedding(2 * PROTOTYPES, EVENT))
        self.cells, self.view_cells = CellHead(EVENT, NEAR), CellHead(size + EVENT, VIEW)
        self.shapes = nn.Buffer(torch.zeros(PROTOTYPES, 4))  # of the prototypes that training has seen

    def encode(self, screen: ScreenFeatures, cells: Tensor, action: Tensor, noisy: bool = False) -> TrackEncoding:
        """Compute the features of each track. `cells` are [B, rows, columns], and `action` is about to be taken."""
        padded = screen.tracks[:, : used_slots(occupied(screen.tracks), NEIGHBOURS)]
        packing = Packing(occupied(padded))
        tracks, player_track = packing.take(padded).T.contiguous(), screen.player_track.T
        own, boxes = embed.track(tracks), embed.motion(tracks)
        is_player = packing.slot == packing.spread(screen.player[:, 0])
        from_player = embed.relation(boxes, embed.motion(player_track).index_select(1, packing.frame)) * ~is_player
        near = embed.cells_around(tracks, NEAR, *cells.shape[1:]) + packing.frame * (cells.shape[1] * cells.shape[2])
        parts = [own, is_player[None].float(), from_player, embed.cells(cells.flatten()[near])]
        inputs = torch.cat([*parts, *self._neighbours(padded, packing, boxes, own)])
        if noisy and self.input_noise:
            inputs = inputs + (torch.rand_like(inputs) - 0.5) * (self.input_noise * math.sqrt(12))
        actions = ACTION_GAIN * torch.cat([action, screen.actions], 1)
        prototypes = self.looks(tracks[PROTOTYPE].long()) + self.looks(tracks[LAST_PROTOTYPE].long() + PROTOTYPES)
        hidden = F.silu(self.inputs(inputs.T) + prototypes + packing.spread(self.actions(actions)))
        pooled = normalised(packing.sum(hidden))
        player = packing.sum(hidden * is_player[:, None])
        context = self.context(torch.cat([pooled, player, actions, embed.scenery(screen.view, screen.overview)], 1))
        shared = packing.spread(self.broadcast(context))
        for index, layer in enumerate(self.layers):
            hidden = hidden + F.silu(layer(hidden) if index else layer(hidden) + shared)
        frames = torch.arange(cells.shape[0], device=cells.device)
        view = embed.cells_around(player_track, VIEW, *cells.shape[1:]) + frames * (cells.shape[1] * cells.shape[2])
        return TrackEncoding(packing, tracks, hidden, context, is_player, near.T, view.T)

    def loss(
        self, encoding: TrackEncoding, matched: Tensor, fresh: Tensor, cells: Tensor, later: Tensor
    ) -> tuple[Metrics, SpriteEvents]:
        """Return each frame's loss terms [B], given its next sprites from `match`, and its cells now and `later`."""
        packing, tracks, hidden = encoding[:3]
        following = packing.take(matched[:, : packing.mask.shape[1]]).T
        births = Packing(occupied(fresh))
        born = births.take(fresh).T
        if self.training:
            for rows in (tracks, following, born):
                self.shapes[rows[PROTOTYPE].long()] = rows[SHAPE].T
        keys, prototype, child_prototype = self._keys(), following[PROTOTYPE].long(), born[PROTOTYPE].long()
        visible, move, fate = prototype > 0, following[POSITION] - tracks[POSITION], self.fate(hidden).float()
        events = self._events(encoding, prototype, move, births, child_prototype)
        terms = {
            "fate": F.binary_cross_entropy_with_logits(fate[:, 0], visible.float(), reduction="none"),
            "prototype": _nll(self.look(hidden, *keys, tracks[PROTOTYPE].long()), prototype) * visible,
            "move": _nll(self.move(hidden, prototype, embed.likely_moves(tracks)), move_class(move)).sum(0) * visible,
            "cells": self.cells.errors(events.tracks, encoding.near, cells, later),
        }
        share = (MAX_WEIGHT / packing.mask.sum(1)).clamp(max=1)
        weighted = torch.stack(list(terms.values()), 1) * packing.spread(share).where(~encoding.is_player, 1)[:, None]
        terms = dict(zip(terms, packing.sum(weighted).unbind(1), strict=True))
        terms["cells"] = terms["cells"] + 2 * self.view_cells.errors(events.summary, encoding.view, cells, later)

        counts, origins, places = self._birth_logits(encoding, fate)
        distances = (births.spread(places) - born[POSITION].T[:, None]).abs().amax(2)
        possible = births.spread(packing.mask)
        slots = possible.shape[1]
        by_track = distances[:, :slots].where(possible, math.inf).min(1)
        origin = by_track.indices.where(by_track.values <= PARENT_REACH, slots + distances[:, slots:].argmin(1))
        child, place, parent = self._children(encoding, births, origin, places)
        error = _nll(births.spread(origins).T, origin) + _nll(self.child_look(child, *keys, parent), child_prototype)
        error = error + _nll(self.child_move(child, child_prototype), move_class(born[POSITION] - place)).sum(0)
        terms["births"] = share * (_nll(counts.T, births.mask.sum(1)) + 0.5 * births.sum(error[:, None])[:, 0])
        return terms, events

    def sample(
        self, encoding: TrackEncoding, cells: Tensor, uniform: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor, SpriteEvents]:
        """Return the next sprites as from `match`, and the next cells. `uniform` is [B, K + BIRTHS + 1, DRAWS]."""
        packing, tracks, hidden = encoding[:3]
        slots, keys, own = packing.mask.shape[1], self._keys(), tracks[PROTOTYPE].long()
        draws, fate = packing.take(uniform[:, :slots]).T, self.fate(hidden).float()
        prototype = sample_class(self.look(hidden, *keys, own), draws[0]) * (draws[1] < fate[:, 0].sigmoid())
        move_logits = self.move(hidden, prototype, embed.likely_moves(tracks))
        move = sample_class(move_logits / temperature, draws[2:]).float() - REACH
        same = prototype == own
        following = self._rows(prototype, tracks[POSITION] + move, tracks[SOURCE] * same)
        following = torch.cat([following[: SHAPE.start], tracks[SHAPE].where(same, following[SHAPE])])

        counts, origins, places = self._birth_logits(encoding, fate)
        count = sample_class(counts.T, uniform[:, -1, 0]) * self.shapes.any()
        births = Packing(torch.arange(BIRTHS, device=count.device) < count[:, None])
        draws = births.take(uniform[:, -1 - BIRTHS : -1]).T
        origin = sample_class(births.spread(origins).T, draws[0])
        child, place, parent = self._children(encoding, births, origin, places)
        child_prototype = sample_class(self.child_look(child, *keys, parent), draws[1])
        offset = sample_class(self.child_move(child, child_prototype) / temperature, draws[2:]).float() - REACH
        fresh = births.put(self._rows(child_prototype, place + offset, torch.zeros_like(place[0])).T)

        events = self._events(encoding, prototype, move, births, child_prototype)
        matched = F.pad(packing.put(following.T), (0, 0, 0, uniform.shape[1] - BIRTHS - 1 - slots))
        later = self.view_cells(events.summary, encoding.view, packing.mask.any(1), cells, cells)
        return matched, fresh, self.cells(events.tracks, encoding.near, packing.valid, cells, later), events

    @torch.no_grad()
    def sensitivity(self, screen: ScreenFeatures, cells: Tensor, action: Tensor) -> Tensor:
        """Return how much each track's predictions change under another frame's actions, as [B, K] in 0 to 3."""
        past, action = (torch.cat([each, each.roll(1, 0)]) for each in (screen.actions, action))
        both = ScreenFeatures._make([*(torch.cat([each, each]) for each in screen[:-1]), past])
        packing, tracks, hidden = self.encode(both, torch.cat([cells, cells]), action)[:3]
        own = tracks[PROTOTYPE].long()
        prototypes, moves = self.look(hidden, *self._keys(), own), self.move(hidden, own, embed.likely_moves(tracks))
        roots = torch.cat([prototypes.softmax(0), moves.softmax(0).flatten(0, 1)]).sqrt()
        real, other = packing.put(roots.T).chunk(2)
        return (real - other).square().sum(2) / 2  # Squared Hellinger distances.

    def _neighbours(self, padded: Tensor, packing: Packing, boxes: Tensor, own: Tensor) -> list[Tensor]:
        unseen = 8 * padded[..., HIDDEN] + 1e4 * ~packing.mask
        y, x, penalty = (packing.spread(each) for each in (padded[..., 1], padded[..., 2], unseen))
        distances = (y - boxes[0, :, None]).abs() + (x - boxes[1, :, None]).abs() + penalty
        parts, slot = [], packing.slot[:, None]
        for _ in range(NEIGHBOURS):
            distances = distances.scatter(1, slot, 1e4)
            distance, slot = distances.min(1, keepdim=True)
            place = packing.place(packing.frame, slot[:, 0])
            relation = embed.relation(boxes, boxes.index_select(1, place))
            parts.append(torch.cat([own[:NEIGHBOUR_FEATURES].index_select(1, place), relation]) * (distance.T < 1e4))
        return parts

    def _keys(self) -> tuple[Tensor, Tensor]:
        """Return the key and the bias of each prototype. An unseen one gets a bias of −50, so it is never sampled."""
        keys = self.keys.weight + self.shape_keys(embed.shape(self.shapes.T).T)
        return keys[:, 1:], keys[:, 0].where(self.shapes[:, 0] > 0, -50.0)

    def _birth_logits(self, encoding: TrackEncoding, fate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the number of births and of their origins [B, K + zones], and the origins' places."""
        packing = encoding.packing
        logits, by_track = self.births(encoding.context).float(), packing.put(fate[:, 1:], -1e4)[..., 0]
        origins = torch.cat([by_track, logits[:, BIRTHS + 1 :]], 1)
        # Likely origins make a birth likely. Through this, a track's own features decide when it fires or splits.
        rate = origins.logsumexp(1, keepdim=True) - 4
        counts = logits[:, : BIRTHS + 1] + rate * (torch.arange(BIRTHS + 1, device=rate.device) > 0)
        zones = self.zones.expand(logits.shape[0], -1, -1)
        return counts, origins, torch.cat([packing.put(encoding.tracks[POSITION].T), zones], 1)

    def _children(self, encoding: TrackEncoding, births: Packing, origin: Tensor, places: Tensor) -> tuple[Tensor, ...]:
        """Return each birth's features, its origin's place [2, N], and its parent's prototype or 0."""
        slots = encoding.packing.mask.shape[1]
        in_zone, parent = origin >= slots, encoding.packing.place(births.frame, origin.clamp(max=slots - 1))
        sources = torch.cat([self.zone_codes.weight, encoding.hidden])
        source = (origin - slots).where(in_zone, parent + len(self.zones))
        child = self.child(torch.cat([sources.index_select(0, source), births.spread(encoding.context)], 1))
        prototypes = F.pad(encoding.tracks[PROTOTYPE], (len(self.zones), 0))[source].long()
        return child, places[births.frame, origin].T, prototypes

    def _rows(self, prototype: Tensor, position: Tensor, source: Tensor) -> Tensor:
        """Return sprites [CHANNELS, M], with their positions clamped to the screen."""
        position = position.clamp(min=0).minimum(constant(self.screen, position)[:, None] - 1)
        return torch.cat([prototype[None].float(), position, source[None], self.shapes[prototype].T])

    def _events(
        self, encoding: TrackEncoding, prototype: Tensor, move: Tensor, births: Packing, child_prototype: Tensor
    ) -> SpriteEvents:
        move = move * (prototype > 0)
        changes = torch.cat([move / 4, (move - encoding.tracks[LAST_MOVE]).abs().clamp(max=8) / 2])
        each = F.silu(self.event(torch.cat([encoding.hidden, changes.T], 1)) + 4 * self.event_looks(prototype))
        total = encoding.packing.sum(each) + births.sum(4 * self.event_looks(child_prototype + PROTOTYPES))
        return SpriteEvents(each, torch.cat([encoding.context, total], 1))


def _nll(logits: Tensor, target: Tensor) -> Tensor:
    """Return the negative log-likelihood under logits [classes, ...]."""
    return -logits.log_softmax(0).gather(0, target[None])[0]
