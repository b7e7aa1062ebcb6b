"""A world model for the whole of a flat-colour screen."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Count, Length, Positive, Weight
from dreamloom.core.batched import LATENT, Metrics, Observation
from dreamloom.core.interfaces import Batch, ModelInfo, Prediction, State, WorldModel
from dreamloom.core.spec import Spec
from dreamloom.models.screen.heads import PlayerFinder
from dreamloom.models.screen.latent import BASE, CHANNELS, LOOK, POSITION, SOURCE, ScreenLatent, ScreenLayout
from dreamloom.models.screen.scenery import Causes, SceneryDynamics, summarise
from dreamloom.models.screen.sprites import BIRTHS, DRAWS, EVENT, Events, Reading, SpriteDynamics
from dreamloom.models.screen.tracks import (
    HIDDEN,
    HISTORY,
    OVERVIEW,
    TRACK,
    VIEW,
    Scene,
    advance,
    cell_features,
    cells_around,
    match,
)
from dreamloom.nn.blocks import masked_mean
from dreamloom.nn.outcomes import RewardTerminationHead

CONTROL_FRAMES = 32  # of each batch, on which the player finder trains
OUTCOME_WEIGHT = 2.0
FRAME_COST = 5  # of a frame without sprites, in sprites


class ScreenWorldModel(nn.Module, WorldModel):
    """Simulates sprites and the scenery's cells, which is fast. Started from whole latents, it simulates pixels too.

    Moves are sampled at `temperature`. At 1, model error adds noise that hinders policy learning. Near 0, the policy
    exploits pixel-exact predictions that fail in the real game.
    """

    reads_screen = True
    latent_format = "screen"

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        context: Length = 4,
        width: Count = 128,
        depth: Length = 3,
        context_noise: Weight = 0.05,
        temperature: Positive = 0.6,
        steps: Length = 4,
        crowd: Length = 8,
    ) -> None:
        super().__init__()
        screen = spec.observations[spec.cameras[0]].shape[:2]
        self.layout, self.action_width = ScreenLayout.from_shape(screen[0], screen[1], latent_shape), spec.action.width
        self.context, self.temperature, self.steps = context, temperature, steps
        self.noise_shape = (self.layout.slots + BIRTHS + 1, DRAWS)
        self.player = PlayerFinder()
        self.sprites = SpriteDynamics(screen[0], screen[1], self.action_width, width, depth, context_noise)
        self.outcome = RewardTerminationHead(width + EVENT, width)
        self.scenery = SceneryDynamics(self.layout, EVENT, width + EVENT)
        self.info = ModelInfo(
            context=context,
            sequence_length=context + steps,
            feature_shape=(1, self.layout.slots * TRACK + sum(Scene.other_sizes(self.action_width))),
            noise_shape=self.noise_shape,
            burn_in=context - 1,
            starts_at_zero=True,
            choose_whole=self._choose_whole,
            update_seconds=0.15,
            batch_share=functools.partial(_batch_share, self.layout, crowd),
        )

    def initial_state(self, batch: int, scene: State) -> State:
        assert self.info.feature_shape
        return {"features": torch.zeros(batch, *self.info.feature_shape), "cells": torch.zeros(batch, *self.layout[1:])}

    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        scene, latent = self._scene(state), self.layout.split(observation[LATENT])
        tracks = advance(scene.tracks, *match(scene.tracks, latent.sprites))
        observed = self._state(tracks, latent.cells, self._with_action(scene.actions, previous_action))
        return observed | _planes(latent, state.get("scenery"))

    def start(self, context: Batch) -> State:
        latents = self.layout.split(context.latents)
        tracks = self._follow(latents.sprites, context.mask)[0][-1]
        state = self._state(tracks, latents.cells[:, -1], _recent_actions(context.actions)[:, -1])
        last = self.layout.split(context.latents[:, -1])
        return state | _planes(last, None if latents.scenery is None else latents.scenery[:, -2:][:, 0])

    def unroll(self, batch: Batch, count: int) -> State:
        latents = self.layout.split(batch.latents)
        tracks = _stacked(self._follow(latents.sprites, batch.mask)[0][-count:])
        states = self._states(tracks, latents.cells[:, -count:], _recent_actions(batch.actions)[:, -count:])
        return {name: value.unflatten(0, (-1, count)) for name, value in states.items()}

    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        scene, cells, planes = self._scene(state), state["cells"], {}
        if noise is None:
            uniform = torch.rand(action.shape[0], *self.noise_shape, device=action.device)
        else:
            uniform = (1 + (noise / math.sqrt(2)).erf()) / 2
        reading = self.sprites.read(scene, cells, action)
        matched, fresh, cells, events = self.sprites.sample(reading, cells, uniform, self.temperature)
        reward, termination = self.outcome.predict(events.summary, sample_reward)
        overview: Tensor | None = scene.overview
        if "scenery" in state:
            unit = self.outcome.rewards.unit
            rewards = torch.cat([(reward * (reward.abs() > unit / 2))[:, None], state["reward"]], 1)
            scenery = self.scenery(state["earlier"], state["scenery"], _causes(reading, events, rewards))
            planes = {"scenery": scenery, "sheet": state["sheet"], "earlier": state["scenery"]}
            planes["reward"] = rewards[:, :1]
            cells, overview = summarise(scenery), None
        tracks = advance(scene.tracks, matched, fresh)
        state = self._state(tracks, cells, self._with_action(scene.actions, action), overview) | planes
        return Prediction(state["features"], reward, termination), state

    def predict(
        self, latents: Tensor, actions: Tensor, sample_reward: bool = False, noise: Tensor | None = None
    ) -> Prediction:
        """Sample the next latent from latents [B, T, N, C] and the action taken at each, as window models do."""
        context = Batch.context(latents, actions[:, :-1], torch.ones_like(latents[:, :, 0, 0], dtype=torch.bool), {})
        prediction, state = self.imagine(self.start(context), actions[:, -1], noise=noise, sample_reward=sample_reward)
        return prediction._replace(latent=self.decode(state)[LATENT])

    def features(self, state: State) -> Tensor:
        return state["features"]

    def decode(self, state: State) -> Observation:
        tracks = self._scene(state).tracks
        sprites = tracks[..., :CHANNELS] * (tracks[..., HIDDEN, None] == 0)
        return {
            LATENT: self.layout.join(ScreenLatent(sprites, state["cells"], state.get("scenery"), state.get("sheet")))
        }

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        assert batch.counted is not None
        steps, latents = self.steps, self.layout.split(batch.latents)
        followed = self._follow(latents.sprites, batch.mask)
        tracks, before = _stacked(followed[0][-steps - 1 : -1]), slice(-steps - 1, -1)
        matched, fresh = (_stacked(each[-steps:]).flatten(0, 1) for each in followed[1:])
        state = self._states(tracks, latents.cells[:, before], _recent_actions(batch.actions)[:, before])
        later, action, reward, terminated, counted = (
            each[:, -steps:].flatten(0, 1)
            for each in (latents.cells, batch.actions, batch.rewards, batch.terminated, batch.counted)
        )
        scene, cells = self._scene(state), state["cells"]
        reading = self.sprites.read(scene, cells, action, noisy=self.training)
        terms, events = self.sprites.loss(reading, matched, fresh, cells, later)
        outcome = self.outcome.errors(events.summary, reward, terminated)
        terms |= {"reward": outcome[0], "termination": outcome[1]}
        terms = {name: masked_mean(term, counted) for name, term in terms.items()}
        some = slice(0, CONTROL_FRAMES * steps, steps)
        control = self.sprites.control(Scene(*(each[some] for each in scene)), cells[some], action[some])
        terms["player"] = self.player.loss(scene.tracks[some], control)
        rewards = torch.stack([reward, F.pad(batch.rewards, (1, 0))[:, before].flatten()], 1)
        causes = Causes(*(each.detach() for each in _causes(reading, events, rewards)))
        terms["cut"] = self.scenery.cuts.loss(cells, causes.overall, later, counted)
        if batch.whole is not None:
            terms |= self._scenery_loss(*batch.whole, scene, matched, causes)
        total = torch.stack(list(terms.values())).sum()
        return total + (OUTCOME_WEIGHT - 1) * (terms["reward"] + terms["termination"]), terms

    def _choose_whole(self, batch: Batch) -> Tensor:
        """Choose the sequence with the most interesting cut. The tiles train on one with a reward and on any one."""
        cells = self.layout.split(batch.latents[:, -self.steps - 1 :]).cells
        interest = self.scenery.cuts.interest(cells[:, :-1].flatten(0, 1), cells[:, 1:].flatten(0, 1))
        rewarded = (batch.rewards[:, -self.steps :] != 0).any(1).float().argmax()
        return torch.stack([interest.argmax() // self.steps, rewarded, torch.full_like(rewarded, len(cells) - 1)])

    def _scenery_loss(self, chosen: Tensor, whole: Tensor, scene: Scene, matched: Tensor, causes: Causes) -> Metrics:
        """Pixels behind sprites are guesses, and do not count. Those behind the player do: it may take them."""
        _, cells, scenery, sheet = self.layout.split(whole)
        assert scenery is not None and sheet is not None
        steps, before, after = self.steps, slice(-self.steps - 1, -1), slice(-self.steps, None)
        if self.training:
            self.scenery.cuts.remember(scenery[0, before], cells[0, before], scenery[0, after], cells[0, after])
        frames = (steps * chosen[1:, None] + torch.arange(steps, device=chosen.device)).flatten()
        earlier, now, later = (scenery[1:, -steps - back :][:, :steps].flatten(0, 1) for back in (2, 1, 0))
        known, player = torch.ones_like(now, dtype=torch.bool), scene.player[frames].long()
        for span, rows in ((before, scene.tracks), (after, matched)):
            owners = (sheet[1:, span].flatten(0, 1) / BASE**3).floor()
            known &= (owners == 0) | (owners == rows[frames, :, SOURCE].gather(1, player)[..., None])
        causes = Causes(*(each[frames] for each in causes))
        return self.scenery.loss(earlier, now, causes, later, known)

    @torch.no_grad()
    def _follow(self, sprites: Tensor, mask: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Track sprites [B, T, K, CHANNELS]. Return the tracks at each frame, and the results of its `match`."""
        tracks = sprites.new_zeros(*sprites[:, 0].shape[:2], TRACK)
        found: list[tuple[Tensor, Tensor, Tensor]] = []
        for frame in (sprites * mask[..., None, None]).unbind(1):
            matched, fresh = match(tracks, frame) if found else (torch.zeros_like(frame), frame)
            tracks = advance(tracks, matched, fresh)
            found.append((tracks, matched, F.pad(fresh, (0, 0, 0, BIRTHS))[:, :BIRTHS]))
        return [each[0] for each in found], [each[1] for each in found], [each[2] for each in found]

    def _scene(self, state: State) -> Scene:
        return Scene.split(state["features"], self.action_width)

    def _state(self, tracks: Tensor, cells: Tensor, actions: Tensor, overview: Tensor | None = None) -> State:
        overview = _overview(cells) if overview is None else overview
        scene = Scene(tracks, self.player(tracks), cells, overview, actions)
        around = cells_around(scene.player_track.T, VIEW, *cells.shape[1:])
        return {"features": scene._replace(view=cells.flatten(1).gather(1, around.T)).join(), "cells": cells}

    def _states(self, tracks: Tensor, cells: Tensor, actions: Tensor) -> State:
        """Return [B × T] states. The overview stays that of the first frame, as it does in imagination."""
        overview = _overview(cells[:, 0]).repeat_interleave(cells.shape[1], 0)
        return self._state(tracks.flatten(0, 1), cells.flatten(0, 1), actions.flatten(0, 1), overview)

    def _with_action(self, actions: Tensor, action: Tensor) -> Tensor:
        return torch.cat([action, actions], 1)[:, : actions.shape[1]]


def _batch_share(layout: ScreenLayout, crowd: int, latents: Tensor) -> float:
    """The cost grows with the sprites, so batches shrink where the mean frame has more than `crowd` of them."""
    sprites = (layout.split(latents).sprites[..., LOOK] > 0).sum().item() / len(latents)
    return min((FRAME_COST + crowd) / (FRAME_COST + sprites), 1.0)


def _overview(cells: Tensor) -> Tensor:
    planes = cell_features(cells.flatten()[None]).view(4, -1, *cells.shape[1:])
    return F.adaptive_avg_pool2d(planes, OVERVIEW).transpose(0, 1).flatten(1)


def _stacked(steps: list[Tensor]) -> Tensor:
    return torch.stack(steps, 1)


def _recent_actions(actions: Tensor) -> Tensor:
    """Return `Scene.actions` at each of the T frames between which the actions [B, T − 1, A] were taken."""
    padded, frames = F.pad(actions, (0, 0, HISTORY, 0)), actions.shape[1] + 1
    return torch.cat([padded[:, start : start + frames] for start in reversed(range(HISTORY))], 2)


def _planes(latent: ScreenLatent, earlier: Tensor | None) -> State:
    if latent.scenery is None or latent.sheet is None:
        return {}
    earlier, reward = latent.scenery if earlier is None else earlier, torch.zeros_like(latent.cells[:, 0, :1])
    return {"scenery": latent.scenery, "sheet": latent.sheet, "earlier": earlier, "reward": reward}


def _causes(reading: Reading, events: Events, rewards: Tensor) -> Causes:
    packing = reading.packing
    return Causes(packing.put(reading.tracks[POSITION].T, -1e3), packing.put(events.tracks), events.summary, rewards)
