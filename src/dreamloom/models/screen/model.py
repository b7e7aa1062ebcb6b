"""The world model `screen`, which predicts the sprites and the scenery of a flat-colour screen."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Length, Parts, Positive, Weight
from dreamloom.core.interfaces import LATENT, Batch, Metrics, ModelInfo, Observation, Prediction, State, WorldModel
from dreamloom.core.spec import Spec
from dreamloom.models.screen import embed
from dreamloom.models.screen.heads import PlayerFinder
from dreamloom.models.screen.latent import BASE, CHANNELS, POSITION, SOURCE, ScreenLatent, ScreenLayout
from dreamloom.models.screen.packing import occupied
from dreamloom.models.screen.scenery import SceneryDynamics, TileCondition
from dreamloom.models.screen.sprites import BIRTHS, DRAWS, EVENT, SpriteDynamics, SpriteEvents, TrackEncoding
from dreamloom.models.screen.tracks import HIDDEN, TRACK, VIEW, ScreenFeatures, advance, match, recent_actions
from dreamloom.nn.blocks import masked_mean, normal_cdf
from dreamloom.nn.outcomes import RewardTerminationHead

PLAYER_FRAMES = 32  # of each batch, on which the player finder trains
OUTCOME_WEIGHT = 2.0
FRAME_COST = 5  # A frame without sprites takes as long to compute as this many sprites.


class ScreenWorldModel(nn.Module, WorldModel):
    """Simulates sprites and the scenery's cells, which is fast. Started from full latents, it simulates pixels too.

    Args:
        context: The frames of context.
        width: The width of the sprites' network.
        depth: Its hidden layers.
        context_noise: The standard deviation of the noise on its input features in training.
        temperature: The sampling temperature of the moves. At 1, model error adds noise that hinders policy learning.
            Near 0, the policy exploits pixel-exact predictions that fail in the real game.
        steps: The transitions of a training sequence that follow the context.
        crowd: Where the mean frame has more sprites than this, batches and pools shrink to take about the same time.
    """

    latent_format = "screen"

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        context: Length = 4,
        width: Length = 128,
        depth: Parts = 3,
        context_noise: Weight = 0.05,
        temperature: Positive = 0.6,
        steps: Length = 4,
        crowd: Length = 8,
    ) -> None:
        super().__init__()
        size = spec.observations[spec.cameras[0]].shape[:2]
        self.layout, self.action_width = ScreenLayout.from_shape(size[0], size[1], latent_shape), spec.action.width
        self.temperature, self.steps, self.max_sprites = temperature, steps, crowd
        self.noise_shape = (self.layout.slots + BIRTHS + 1, DRAWS)
        self.player = PlayerFinder()
        self.sprites = SpriteDynamics(size[0], size[1], self.action_width, width, depth, context_noise)
        self.outcome = RewardTerminationHead(width + EVENT, width)
        self.scenery = SceneryDynamics(self.layout, EVENT, width + EVENT)
        self.info = ModelInfo(
            context=context,
            sequence_length=context + steps,
            feature_shape=(1, self.layout.slots * TRACK + sum(ScreenFeatures.other_sizes(self.action_width))),
            noise_shape=self.noise_shape,
            burn_in=context - 1,
            starts_at_zero=True,
            choose_full=self._choose_full,
            batch_scale=self._batch_scale,
        )

    def initial_state(self, batch: int, scene: State) -> State:
        assert self.info.feature_shape
        return {"features": torch.zeros(batch, *self.info.feature_shape), "cells": torch.zeros(batch, *self.layout[1:])}

    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        screen, latent = self._split(state), self.layout.split(observation[LATENT])
        tracks = advance(screen.tracks, *match(screen.tracks, latent.sprites))
        observed = self._state(tracks, latent.cells, screen.actions_after(previous_action))
        return observed | _planes(latent, state.get("scenery"))

    def start(self, context: Batch) -> State:
        latents = self.layout.split(context.latents)
        tracks = self._track(latents.sprites, context.mask)[0][-1]
        state = self._state(tracks, latents.cells[:, -1], recent_actions(context.actions)[:, -1])
        last = self.layout.split(context.latents[:, -1])
        return state | _planes(last, None if latents.scenery is None else latents.scenery[:, -2:][:, 0])

    def unroll(self, batch: Batch, count: int) -> State:
        latents = self.layout.split(batch.latents)
        tracks = torch.stack(self._track(latents.sprites, batch.mask)[0][-count:], 1)
        states = self._states(tracks, latents.cells[:, -count:], recent_actions(batch.actions)[:, -count:])
        return {name: value.unflatten(0, (-1, count)) for name, value in states.items()}

    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        screen, cells, planes = self._split(state), state["cells"], {}
        shape = (action.shape[0], *self.noise_shape)
        uniform = torch.rand(shape, device=action.device) if noise is None else normal_cdf(noise)
        encoding = self.sprites.encode(screen, cells, action)
        matched, fresh, cells, events = self.sprites.sample(encoding, cells, uniform, self.temperature)
        reward, termination = self.outcome.predict(events.summary, sample_reward)
        overview: Tensor | None = screen.overview
        if "scenery" in state:
            unit = self.outcome.rewards.unit
            rewards = torch.cat([(reward * (reward.abs() > unit / 2))[:, None], state["reward"]], 1)
            condition = _tile_condition(encoding, events, rewards)
            scenery, cells = self.scenery(state["earlier"], state["scenery"], state["cells"], condition)
            planes = {"scenery": scenery, "sheet": state["sheet"], "earlier": state["scenery"]}
            planes["reward"] = rewards[:, :1]
            overview = None
        tracks = advance(screen.tracks, matched, fresh)
        state = self._state(tracks, cells, screen.actions_after(action), overview) | planes
        return Prediction(state["features"], reward, termination), state

    def features(self, state: State) -> Tensor:
        return state["features"]

    def decode(self, state: State) -> Observation:
        tracks = self._split(state).tracks
        sprites = tracks[..., :CHANNELS] * (tracks[..., HIDDEN, None] == 0)
        latent = ScreenLatent(sprites, state["cells"], state.get("scenery"), state.get("sheet"))
        return {LATENT: self.layout.join(latent)}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        assert batch.counted is not None
        steps, latents = self.steps, self.layout.split(batch.latents)
        followed = self._track(latents.sprites, batch.mask)
        tracks, before = torch.stack(followed[0][-steps - 1 : -1], 1), slice(-steps - 1, -1)
        matched, fresh = (torch.stack(each[-steps:], 1).flatten(0, 1) for each in followed[1:])
        state = self._states(tracks, latents.cells[:, before], recent_actions(batch.actions)[:, before])
        later, action, reward, terminated, counted = (
            each[:, -steps:].flatten(0, 1)
            for each in (latents.cells, batch.actions, batch.rewards, batch.terminated, batch.counted)
        )
        screen, cells = self._split(state), state["cells"]
        encoding = self.sprites.encode(screen, cells, action, noisy=self.training)
        terms, events = self.sprites.loss(encoding, matched, fresh, cells, later)
        outcome = self.outcome.errors(events.summary, reward, terminated)
        terms |= {"reward": outcome[0], "termination": outcome[1]}
        terms = {name: masked_mean(term, counted) for name, term in terms.items()}
        some = slice(0, PLAYER_FRAMES * steps, steps)
        subset = ScreenFeatures(*(each[some] for each in screen))
        terms["player"] = self.player.loss(subset.tracks, self.sprites.sensitivity(subset, cells[some], action[some]))
        rewards = torch.stack([reward, F.pad(batch.rewards, (1, 0))[:, before].flatten()], 1)
        condition = TileCondition(*(each.detach() for each in _tile_condition(encoding, events, rewards)))
        terms["cut"] = self.scenery.cuts.loss(cells, condition.overall, later, counted)
        if batch.full is not None:
            terms |= self._scenery_loss(*batch.full, screen, matched, condition)
        total = torch.stack(list(terms.values())).sum()
        return total + (OUTCOME_WEIGHT - 1) * (terms["reward"] + terms["termination"]), terms

    def _choose_full(self, batch: Batch) -> Tensor:
        """Return the indices of the three sequences whose pixels `loss` needs.

        The first has the step of the highest `Cuts.priority`, and may add a stored scene. The tiles train on the other
        two: the first sequence that has a reward, and the batch's last.
        """
        cells = self.layout.split(batch.latents[:, -self.steps - 1 :]).cells
        priority = self.scenery.cuts.priority(cells[:, :-1].flatten(0, 1), cells[:, 1:].flatten(0, 1))
        rewarded = (batch.rewards[:, -self.steps :] != 0).any(1).float().argmax()
        return torch.stack([priority.argmax() // self.steps, rewarded, torch.full_like(rewarded, len(cells) - 1)])

    def _scenery_loss(
        self, chosen: Tensor, full: Tensor, screen: ScreenFeatures, matched: Tensor, condition: TileCondition
    ) -> Metrics:
        """Return the tiles' loss on the `chosen` sequences, and store the first one's cut.

        Pixels behind sprites are masked, since the encoder filled them in. The player is exempt: it may collect items.
        """
        _, cells, scenery, sheet = self.layout.split(full)
        assert scenery is not None and sheet is not None
        steps, before, after = self.steps, slice(-self.steps - 1, -1), slice(-self.steps, None)
        if self.training:
            self.scenery.cuts.store(scenery[0, before], cells[0, before], scenery[0, after], cells[0, after])
        frames = (steps * chosen[1:, None] + torch.arange(steps, device=chosen.device)).flatten()
        earlier, now, later = (scenery[1:, -steps - back :][:, :steps].flatten(0, 1) for back in (2, 1, 0))
        known, player = torch.ones_like(now, dtype=torch.bool), screen.player[frames].long()
        for span, rows in ((before, screen.tracks), (after, matched)):
            owners = (sheet[1:, span].flatten(0, 1) / BASE**3).floor()
            known &= (owners == 0) | (owners == rows[frames, :, SOURCE].gather(1, player)[..., None])
        condition = TileCondition(*(each[frames] for each in condition))
        return self.scenery.loss(earlier, now, condition, later, known)

    @torch.no_grad()
    def _track(self, sprites: Tensor, mask: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Track sprites [B, T, K, CHANNELS]. Return the tracks at each frame, and the results of its `match`."""
        tracks = sprites.new_zeros(*sprites[:, 0].shape[:2], TRACK)
        found: list[tuple[Tensor, Tensor, Tensor]] = []
        for frame in (sprites * mask[..., None, None]).unbind(1):
            matched, fresh = match(tracks, frame) if found else (torch.zeros_like(frame), frame)
            tracks = advance(tracks, matched, fresh)
            found.append((tracks, matched, F.pad(fresh, (0, 0, 0, BIRTHS))[:, :BIRTHS]))
        return [each[0] for each in found], [each[1] for each in found], [each[2] for each in found]

    def _split(self, state: State) -> ScreenFeatures:
        return ScreenFeatures.split(state["features"], self.action_width)

    def _state(self, tracks: Tensor, cells: Tensor, actions: Tensor, overview: Tensor | None = None) -> State:
        overview = embed.overview(cells) if overview is None else overview
        screen = ScreenFeatures(tracks, self.player(tracks), cells, overview, actions)
        around = embed.cells_around(screen.player_track.T, VIEW, *cells.shape[1:])
        return {"features": screen._replace(view=cells.flatten(1).gather(1, around.T)).join(), "cells": cells}

    def _states(self, tracks: Tensor, cells: Tensor, actions: Tensor) -> State:
        """Return [B × T] states. The overview stays that of the first frame, as it does in imagination."""
        overview = embed.overview(cells[:, 0]).repeat_interleave(cells.shape[1], 0)
        return self._state(tracks.flatten(0, 1), cells.flatten(0, 1), actions.flatten(0, 1), overview)

    def _batch_scale(self, latents: Tensor) -> float:
        """Return min(1, (5 + `max_sprites`) / (5 + mean sprites in a frame)), which bounds the time of a batch."""
        sprites = occupied(self.layout.split(latents).sprites).sum().item() / len(latents)
        return min((FRAME_COST + self.max_sprites) / (FRAME_COST + sprites), 1.0)


def _planes(latent: ScreenLatent, earlier: Tensor | None) -> State:
    """Return the entries of the state that only a full latent has. `earlier` is the previous frame's scenery."""
    if latent.scenery is None or latent.sheet is None:
        return {}
    earlier, reward = latent.scenery if earlier is None else earlier, torch.zeros_like(latent.cells[:, 0, :1])
    return {"scenery": latent.scenery, "sheet": latent.sheet, "earlier": earlier, "reward": reward}


def _tile_condition(encoding: TrackEncoding, events: SpriteEvents, rewards: Tensor) -> TileCondition:
    positions = encoding.packing.put(encoding.tracks[POSITION].T, -1e3)
    return TileCondition(positions, encoding.packing.put(events.tracks), events.summary, rewards)
