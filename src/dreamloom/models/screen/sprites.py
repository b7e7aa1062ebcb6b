"""The dynamics of sprites: one network, shared by all tracks, predicts how each goes on and which new ones appear."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Metrics
from dreamloom.core.devices import constant
from dreamloom.models.screen.heads import KEY, NEAR, REACH, CellHead, LookHead, MoveHead, draw, move_class
from dreamloom.models.screen.latent import CHANNELS, LOOK, LOOKS, POSITION, SHAPE, SOURCE
from dreamloom.models.screen.packing import Packing, used_slots
from dreamloom.models.screen.tracks import (
    CONTACT_FEATURES,
    HIDDEN,
    HISTORY,
    LAST_LOOK,
    LAST_MOVE,
    LOOK_FEATURES,
    OFFSET_FEATURES,
    OVERVIEW,
    STEP,
    TRACK_FEATURES,
    VIEW,
    Scene,
    cell_features,
    cells_around,
    contact_features,
    look_features,
    motion,
    offset_features,
    track_features,
)
from dreamloom.nn.blocks import mlp, zeroed

NEIGHBOURS = 2
RELATION_FEATURES = OFFSET_FEATURES + CONTACT_FEATURES
NEIGHBOUR_FEATURES = LOOK_FEATURES + 3  # with its last step
BIRTHS = 4  # the most new sprites in a step
PARENT_REACH = 16  # pixels. A new sprite with no track this near comes from a *zone* of the screen.
EVENT = 64  # features of what happened to a sprite
DRAWS = 4  # uniform numbers for each track or birth
ACTION_GAIN = 2.0
ATTENDED = 4  # A crowd weighs as much as this many sprites, so that the player and the reward are still learned.


class Reading(NamedTuple):
    """The network's view of B frames with M tracks in all."""

    packing: Packing
    tracks: Tensor  # [TRACK, M]
    hidden: Tensor  # [M, width]
    context: Tensor  # [B, width]
    is_player: Tensor  # [M]
    near: Tensor  # [M, NEAR²], flat indices into the batch's cells
    view: Tensor  # [B, VIEW²], the same around the player


class Events(NamedTuple):
    """What happened in a step, for the heads that depend on it."""

    tracks: Tensor  # [M, EVENT]
    summary: Tensor  # [B, width + EVENT]


class SpriteDynamics(nn.Module):
    """A track is read with its nearest neighbours, its offset from the player and the cells around it."""

    def __init__(self, height: int, width: int, action_width: int, size: int, depth: int, input_noise: float) -> None:
        super().__init__()
        self.screen, self.input_noise = (height, width), input_noise
        inputs = TRACK_FEATURES + 1 + RELATION_FEATURES + 4 * NEAR**2
        self.inputs = nn.Linear(inputs + NEIGHBOURS * (NEIGHBOUR_FEATURES + RELATION_FEATURES), size)
        self.looks = zeroed(nn.Embedding(2 * LOOKS, size))  # the present one, and the previous one
        actions = (HISTORY + 1) * action_width
        self.actions = nn.Linear(actions, size, bias=False)
        self.context = mlp(2 * size + actions + 4 * (VIEW**2 + math.prod(OVERVIEW)), size, 1)
        self.broadcast = nn.Linear(size, size, bias=False)
        self.layers = nn.ModuleList(nn.Linear(size, size) for _ in range(max(depth - 1, 1)))
        self.keys, self.shape_keys = zeroed(nn.Embedding(LOOKS, KEY + 1)), nn.Linear(LOOK_FEATURES, KEY + 1)
        self.fate, self.look, self.move = nn.Linear(size, 2), LookHead(size), MoveHead(size)

        grid = [math.ceil(side / (2 * REACH)) for side in self.screen]
        centres = ((torch.arange(count) + 0.5) * side // count for count, side in zip(grid, self.screen, strict=True))
        self.zones = nn.Buffer(torch.cartesian_prod(*centres), persistent=False)
        self.births = nn.Sequential(mlp(size, size, 1), nn.Linear(size, BIRTHS + 1 + len(self.zones)))
        self.zone_codes = nn.Embedding(len(self.zones), size)
        self.child = mlp(2 * size, size, 1)
        self.child_look, self.child_move = LookHead(size), MoveHead(size)

        self.event, self.event_looks = nn.Linear(size + 4, EVENT), zeroed(nn.Embedding(2 * LOOKS, EVENT))
        self.cells, self.view_cells = CellHead(EVENT, NEAR), CellHead(size + EVENT, VIEW)
        self.shapes = nn.Buffer(torch.zeros(LOOKS, 4))  # of the looks that training has seen

    def read(self, scene: Scene, cells: Tensor, action: Tensor, noisy: bool = False) -> Reading:
        """`cells` are [B, rows, columns], and `action` is the one about to be taken."""
        padded = scene.tracks[:, : used_slots(scene.tracks[..., LOOK] > 0, NEIGHBOURS)]
        packing = Packing(padded[..., LOOK] > 0)
        tracks = packing.take(padded).T.contiguous()
        own, boxes = track_features(tracks), motion(tracks)
        is_player = packing.slot == packing.spread(scene.player[:, 0])
        from_player = _relation(boxes, motion(scene.player_track.T).index_select(1, packing.frame)) * ~is_player
        near = cells_around(tracks, NEAR, *cells.shape[1:]) + packing.frame * (cells.shape[1] * cells.shape[2])
        parts = [own, is_player[None].float(), from_player, cell_features(cells.flatten()[near])]
        inputs = torch.cat([*parts, *self._neighbours(padded, packing, boxes, own)])
        if noisy and self.input_noise:
            inputs = inputs + (torch.rand_like(inputs) - 0.5) * (self.input_noise * math.sqrt(12))
        actions = ACTION_GAIN * torch.cat([action, scene.actions], 1)
        looks = self.looks(tracks[LOOK].long()) + self.looks(tracks[LAST_LOOK].long() + LOOKS)
        hidden = F.silu(self.inputs(inputs.T) + looks + packing.spread(self.actions(actions)))
        pooled = F.layer_norm(packing.sum(hidden), hidden.shape[1:])
        player, scenery = packing.sum(hidden * is_player[:, None]), cell_features(scene.view.T.contiguous()).T
        context = self.context(torch.cat([pooled, player, actions, scenery, scene.overview], 1))
        shared = packing.spread(self.broadcast(context))
        for index, layer in enumerate(self.layers):
            hidden = hidden + F.silu(layer(hidden) if index else layer(hidden) + shared)
        frames = torch.arange(cells.shape[0], device=cells.device)
        view = cells_around(scene.player_track.T, VIEW, *cells.shape[1:]) + frames * (cells.shape[1] * cells.shape[2])
        return Reading(packing, tracks, hidden, context, is_player, near.T, view.T)

    def loss(
        self, reading: Reading, matched: Tensor, fresh: Tensor, cells: Tensor, later: Tensor
    ) -> tuple[Metrics, Events]:
        """Return each frame's loss terms [B], given its next sprites from `match`, and its cells now and `later`."""
        packing, tracks, hidden = reading[:3]
        following = packing.take(matched[:, : packing.mask.shape[1]]).T
        births = Packing(fresh[..., LOOK] > 0)
        born = births.take(fresh).T
        if self.training:
            for rows in (tracks, following, born):
                self.shapes[rows[LOOK].long()] = rows[SHAPE].T
        keys, look, child_look = self._keys(), following[LOOK].long(), born[LOOK].long()
        visible, move, fate = look > 0, following[POSITION] - tracks[POSITION], self.fate(hidden).float()
        events = self._events(reading, look, move, births, child_look)
        terms = {
            "fate": F.binary_cross_entropy_with_logits(fate[:, 0], visible.float(), reduction="none"),
            "look": _surprise(self.look(hidden, *keys, tracks[LOOK].long()), look) * visible,
            "move": _surprise(self.move(hidden, look, _hints(tracks)), move_class(move)).sum(0) * visible,
            "cells": self.cells.errors(events.tracks, reading.near, cells, later),
        }
        share = (ATTENDED / packing.mask.sum(1)).clamp(max=1)
        weighted = torch.stack(list(terms.values()), 1) * packing.spread(share).where(~reading.is_player, 1)[:, None]
        terms = dict(zip(terms, packing.sum(weighted).unbind(1), strict=True))
        terms["cells"] = terms["cells"] + 2 * self.view_cells.errors(events.summary, reading.view, cells, later)

        counts, origins, places = self._birth_logits(reading, fate)
        distances = (births.spread(places) - born[POSITION].T[:, None]).abs().amax(2)
        possible = births.spread(packing.mask)
        slots = possible.shape[1]
        by_track = distances[:, :slots].where(possible, math.inf).min(1)
        origin = by_track.indices.where(by_track.values <= PARENT_REACH, slots + distances[:, slots:].argmin(1))
        child, place, parent_look = self._children(reading, births, origin, places)
        error = _surprise(births.spread(origins).T, origin) + _surprise(
            self.child_look(child, *keys, parent_look), child_look
        )
        error = error + _surprise(self.child_move(child, child_look), move_class(born[POSITION] - place)).sum(0)
        terms["births"] = share * (_surprise(counts.T, births.mask.sum(1)) + 0.5 * births.sum(error[:, None])[:, 0])
        return terms, events

    def sample(
        self, reading: Reading, cells: Tensor, uniform: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor, Events]:
        """Return the next sprites as from `match`, and the next cells. `uniform` is [B, K + BIRTHS + 1, DRAWS]."""
        packing, tracks, hidden = reading[:3]
        slots, keys, own = packing.mask.shape[1], self._keys(), tracks[LOOK].long()
        draws, fate = packing.take(uniform[:, :slots]).T, self.fate(hidden).float()
        look = draw(self.look(hidden, *keys, own), draws[0]) * (draws[1] < fate[:, 0].sigmoid())
        move = draw(self.move(hidden, look, _hints(tracks)) / temperature, draws[2:]).float() - REACH
        same = look == own
        following = self._rows(look, tracks[POSITION] + move, tracks[SOURCE] * same)
        following = torch.cat([following[: SHAPE.start], tracks[SHAPE].where(same, following[SHAPE])])

        counts, origins, places = self._birth_logits(reading, fate)
        count = draw(counts.T, uniform[:, -1, 0]) * self.shapes.any()
        births = Packing(torch.arange(BIRTHS, device=count.device) < count[:, None])
        draws = births.take(uniform[:, -1 - BIRTHS : -1]).T
        child, place, parent_look = self._children(reading, births, draw(births.spread(origins).T, draws[0]), places)
        child_look = draw(self.child_look(child, *keys, parent_look), draws[1])
        offset = draw(self.child_move(child, child_look) / temperature, draws[2:]).float() - REACH
        fresh = births.put(self._rows(child_look, place + offset, torch.zeros_like(place[0])).T)

        events = self._events(reading, look, move, births, child_look)
        matched = F.pad(packing.put(following.T), (0, 0, 0, uniform.shape[1] - BIRTHS - 1 - slots))
        later = self.view_cells(events.summary, reading.view, packing.mask.any(1), cells, cells)
        return matched, fresh, self.cells(events.tracks, reading.near, packing.valid, cells, later), events

    @torch.no_grad()
    def control(self, scene: Scene, cells: Tensor, action: Tensor) -> Tensor:
        """Return how far each track's next look and move differ under another frame's actions, [B, K] in 0 to 3."""
        both = Scene(*(torch.cat([each, each]) for each in scene))._replace(actions=_with_others(scene.actions))
        packing, tracks, hidden = self.read(both, torch.cat([cells, cells]), _with_others(action))[:3]
        own = tracks[LOOK].long()
        looks, moves = self.look(hidden, *self._keys(), own), self.move(hidden, own, _hints(tracks))
        roots = torch.cat([looks.softmax(0), moves.softmax(0).flatten(0, 1)]).sqrt()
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
            seen = [own[:NEIGHBOUR_FEATURES].index_select(1, place), _relation(boxes, boxes.index_select(1, place))]
            parts.append(torch.cat(seen) * (distance.T < 1e4))
        return parts

    def _keys(self) -> tuple[Tensor, Tensor]:
        """Return the key and the bias of each look. Those that training has not seen cannot be drawn."""
        keys = self.keys.weight + self.shape_keys(look_features(self.shapes.T).T)
        return keys[:, 1:], keys[:, 0].where(self.shapes[:, 0] > 0, -50.0)

    def _birth_logits(self, reading: Reading, fate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the number of births and of their origins [B, K + zones], and the origins' places."""
        packing = reading.packing
        logits, by_track = self.births(reading.context).float(), packing.put(fate[:, 1:], -1e4)[..., 0]
        origins = torch.cat([by_track, logits[:, BIRTHS + 1 :]], 1)
        # Likely origins make a birth likely. Through this, a track's own features decide when it fires or splits.
        rate = origins.logsumexp(1, keepdim=True) - 4
        counts = logits[:, : BIRTHS + 1] + rate * (torch.arange(BIRTHS + 1, device=rate.device) > 0)
        zones = self.zones.expand(logits.shape[0], -1, -1)
        return counts, origins, torch.cat([packing.put(reading.tracks[POSITION].T), zones], 1)

    def _children(self, reading: Reading, births: Packing, origin: Tensor, places: Tensor) -> tuple[Tensor, ...]:
        """Return each birth's features, its origin's place [2, N], and its parent's look or 0."""
        slots = reading.packing.mask.shape[1]
        in_zone, parent = origin >= slots, reading.packing.place(births.frame, origin.clamp(max=slots - 1))
        sources = torch.cat([self.zone_codes.weight, reading.hidden])
        source = (origin - slots).where(in_zone, parent + len(self.zones))
        child = self.child(torch.cat([sources.index_select(0, source), births.spread(reading.context)], 1))
        looks = F.pad(reading.tracks[LOOK], (len(self.zones), 0))[source].long()
        return child, places[births.frame, origin].T, looks

    def _rows(self, look: Tensor, position: Tensor, source: Tensor) -> Tensor:
        """Return sprites [CHANNELS, M]. They stay on the screen."""
        position = position.clamp(min=0).minimum(constant(self.screen, position)[:, None] - 1)
        rows = torch.cat([look[None].float(), position, source[None], self.shapes[look].T])
        assert len(rows) == CHANNELS
        return rows

    def _events(self, reading: Reading, look: Tensor, move: Tensor, births: Packing, child_look: Tensor) -> Events:
        move = move * (look > 0)
        changes = torch.cat([move / 4, (move - reading.tracks[LAST_MOVE]).abs().clamp(max=8) / 2])
        each = F.silu(self.event(torch.cat([reading.hidden, changes.T], 1)) + 4 * self.event_looks(look))
        total = reading.packing.sum(each) + births.sum(4 * self.event_looks(child_look + LOOKS))
        return Events(each, torch.cat([reading.context, total], 1))


def _relation(boxes: Tensor, others: Tensor) -> Tensor:
    return torch.cat([offset_features(others[:2] - boxes[:2]), contact_features(boxes, others)])


def _with_others(values: Tensor) -> Tensor:
    return torch.cat([values, values.roll(1, 0)])


def _hints(tracks: Tensor) -> Tensor:
    last = tracks[LAST_MOVE]
    return torch.stack([last, -last, tracks[LAST_MOVE.start + STEP : LAST_MOVE.stop + STEP]])


def _surprise(logits: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy for logits [classes, ...]."""
    return -logits.log_softmax(0).gather(0, target[None])[0]
