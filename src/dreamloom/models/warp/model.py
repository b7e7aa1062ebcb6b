"""The warp model's state, its latent dynamics and its loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Fraction, Length
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import (
    Batch,
    Metrics,
    ModelInfo,
    Observation,
    Prediction,
    State,
    WorldModel,
    real_key,
    replace_rows,
    rows_where,
    without_padding,
)
from dreamloom.core.spec import Spec
from dreamloom.models.warp.autoencoder import RATE, SketchAutoencoder, as_field, as_floats, has_field
from dreamloom.models.warp.renderer import Augmentation, Renderer
from dreamloom.nn.blocks import RunningMoments, masked_mean, mlp, normalised, snapshot, zeroed
from dreamloom.nn.outcomes import RewardTerminationHead
from dreamloom.nn.pixels import scaled

CONTEXT = 2  # the anchor, and the frame before it
DRAWN_STEPS = 2  # frames of each sequence that the losses on pixels cover
CODE_NOISE, PATH_NOISE, TARGET_GRADIENT = 0.1, 0.3, 0.3
ERROR_FLOOR = 1e-3  # added to a frame's squared error before its logarithm
OUTCOME_WEIGHT = 0.3
ACTIONS = ("action", "earlier_action", "anchor_action", "action_sum")


class WarpWorldModel(WorldModel, nn.Module):
    """Predicts a small latent step by step, and draws frames from the last real observation, the anchor.

    The latent gives rewards, the policy's features and a sketch of each camera, which is accurate only in scenes like
    the training ones. The renderer also reads the error of the anchor's sketch. In the fraction `foreign_share` of its
    training it gets another sequence's sketches, so it learns to warp the anchor's pixels where that error is large.

    Args:
        horizon: The steps that a training sequence predicts from its last real frame.
        code: The size of the code that the cameras share.
        width: The width of the dynamics.
        channels: The width of the renderer's finest features.
        rendered_share: The share of each batch on which the renderer trains.
        foreign_share: The share of those sequences that get another sequence's sketches, as if their scene were new.
    """

    trains_encoder = True

    def __init__(
        self,
        spec: Spec,
        text_width: int,
        text_dropout: float,
        horizon: Length = 8,
        code: Length = 32,
        width: Length = 192,
        channels: Length = 32,
        rendered_share: Fraction = 0.33,
        foreign_share: Fraction = 0.6,
    ) -> None:
        super().__init__()
        if not spec.cameras:
            raise UserError("stage_2.target=warp needs a camera. Set stage_2.target=mlp or video_transformer.")
        self.spec, self.horizon, self.text_width, self.text_dropout = spec, horizon, text_width, text_dropout
        self.rendered_share, self.swap_share = rendered_share, foreign_share
        self.autoencoder = SketchAutoencoder(spec, code, width)
        (plain, _), size, actions = self.autoencoder.sizes, self.autoencoder.latent_shape[1], spec.action.width
        self.levels = RunningMoments((actions + plain + 1,), RATE, shared_floor=False)
        self.changes = RunningMoments((actions + plain + 1,), RATE, shared_floor=False)
        self.embed = nn.Linear(2 * size + 3 * actions + text_width + 1, width)
        self.blocks = nn.ModuleList(nn.Sequential(mlp(width, width, 1), nn.Linear(width, width)) for _ in range(2))
        self.head = zeroed(nn.Linear(width, size))
        self.outcome = RewardTerminationHead(width, width)
        self.renderer = Renderer(spec, 4 * actions + 2 * plain + 3, channels, 4 * channels)
        self.info = ModelInfo(
            context=CONTEXT,
            sequence_length=CONTEXT + horizon,
            feature_shape=(1, 2 * size),
            trains_encoder=True,
            reads_scene=True,
            autoencoder=self.autoencoder,
            sketches=True,
        )

    def initial_state(self, batch: int, scene: State) -> State:
        fields, actions = self.spec.observations, self.spec.action.width
        frames = {key: torch.zeros(batch, 2, *fields[key].shape, dtype=fields[key].dtype) for key in self.spec.cameras}
        unknown = {"acted": torch.ones(batch, actions, dtype=torch.bool), "text": torch.zeros(batch, self.text_width)}
        latent = torch.zeros(batch, self.autoencoder.latent_shape[1])
        begun = torch.zeros(batch, dtype=torch.bool)
        state = self._anchored(latent, latent, torch.zeros(batch, actions), begun) | {"begun": begun}
        return unknown | scene | state | {f"frames/{key}": value for key, value in frames.items()}

    def observe(self, state: State, observation: Observation, previous_action: Tensor) -> State:
        latent, follows = self.autoencoder.encode(observation)[:, 0], state["begun"]
        action, adjacent = previous_action.where(state["acted"], 0), follows & (state["age"] == 0)
        state = state | self._anchored(latent, rows_where(follows, state["latent"], latent), action, follows)
        for key in self.spec.cameras:
            frame = without_padding(observation, key).to(self.spec.observations[key].dtype)
            previous = rows_where(adjacent, state[f"frames/{key}"][:, 1], frame)
            state[f"frames/{key}"] = torch.stack([previous, frame], 1)
        return state | {"begun": torch.ones_like(follows)}

    def imagine(
        self, state: State, action: Tensor, *, noise: Tensor | None = None, sample_reward: bool = False
    ) -> tuple[Prediction, State]:
        hidden, changed = self._step(state, action)
        state = state | changed
        return Prediction(self.features(state), *self.outcome.predict(hidden, sample_reward)), state

    def features(self, state: State) -> Tensor:
        return torch.cat([state["latent"], state["motion"]], 1)[:, None]

    def decode(self, state: State) -> Observation:
        latents, path = torch.stack([state["anchor"], state["latent"]], 1), self._path(state)[:, None]
        sketches, found = self.autoencoder.sketch(latents.flatten(0, 1)), {}
        for camera, key in enumerate(self.spec.cameras):
            frames, own = state[f"frames/{key}"], sketches[key].unflatten(0, (-1, 2))
            # An export's mean frame may be coarse. The anchor then supplies the scene that the sketches lack.
            missing = scaled(as_floats(frames[:, 1:]), own.shape[3:]) - own[:, :1]
            own = own + missing * self.autoencoder.sketchers[camera].is_coarse
            drawn = self.renderer(camera, as_floats(frames), own, path, torch.ones_like(path[..., 0]))[:, 0]
            found[key] = rows_where(state["age"] == 0, frames[:, 1], as_field(drawn, self.spec.observations[key]))
        return found | self.autoencoder.decode_plain(state["latent"])

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Roll the latent out from each sequence's second frame, and compare a few of its steps in pixels."""
        assert batch.observations is not None
        observations, scene, (size, length) = batch.observations, batch.scene, batch.mask.shape
        actions, taken = batch.actions.where(scene["acted"][:, None], 0), batch.mask[:, 1:-1]
        if self.training:
            self.autoencoder.update({key: value[:, -1] for key, value in observations.items()})
            scene = scene | {"text": scene["text"] * (torch.rand_like(batch.rewards[:, :1]) >= self.text_dropout)}
        latents = self.autoencoder.encode({key: value.flatten(0, 1) for key, value in observations.items()})
        latents, plain = latents.unflatten(0, (size, length))[:, :, 0], self.autoencoder.sizes[0]
        if self.training:
            self._update_units(torch.cat([actions, latents[:, 1:, :plain]], 2), taken)
        seen = latents[:, :2] + CODE_NOISE * F.pad(torch.randn_like(latents[:, :2, plain:]), (plain, 0))
        state, steps = scene | self._anchored(seen[:, 1], seen[:, 0], actions[:, 0], batch.mask[:, 0]), []
        for t in range(self.horizon):
            hidden, changed = self._step(state, actions[:, t + 1])
            state = replace_rows(state, taken[:, t], changed)
            steps.append((hidden, state["latent"], self._path(state, PATH_NOISE)))
        hidden, predicted, paths = (torch.stack(each, 1) for each in zip(*steps, strict=True))
        errors = (predicted - latents[:, 2:].detach().lerp(latents[:, 2:], TARGET_GRADIENT)).square()
        rewarded = taken & scene["rewarded"][:, None]
        reward, termination = self.outcome.errors(hidden, batch.rewards[:, 1:] * rewarded, batch.terminated[:, 1:])
        parts = torch.stack([part.mean(2) for part in errors.tensor_split([plain], 2) if part.numel()])
        terms = {
            "dynamics": masked_mean(parts.sum(0), taken),
            "reward": masked_mean(reward, rewarded),
            "termination": masked_mean(termination, taken),
        }
        chosen = (torch.rand_like(batch.rewards[:, 1:]) + taken).topk(min(DRAWN_STEPS, self.horizon)).indices
        drawn = torch.cat([seen[:, 1:], predicted.take_along_dim(chosen[..., None], 1)], 1)
        terms |= self._pixel_losses(observations, chosen + 2, drawn, paths.take_along_dim(chosen[..., None], 1))
        outcomes = OUTCOME_WEIGHT * (terms["reward"] + terms["termination"])
        return terms["dynamics"] + terms["sketch"].log() + terms["frames"].log() + outcomes, terms

    def _pixel_losses(self, observations: Observation, times: Tensor, latents: Tensor, paths: Tensor) -> Metrics:
        """Return the geometric means of the squared errors of the sketches and of the rendered frames.

        `latents` [B, 1 + S, D] are the anchor's and those predicted for `times` [B, S].
        """
        size, count = len(times), max(round(self.rendered_share * len(times)), 1)
        rows = torch.arange(size, device=times.device)[:, None]
        times = torch.cat([torch.arange(2, device=times.device).expand(size, 2), times], 1)
        sketches, errors, present = self.autoencoder.sketch(latents.flatten(0, 1)), [], []
        swapped = torch.rand(count, device=times.device) < self.swap_share
        for camera, key in enumerate(self.spec.cameras):
            picked = {name: observations[name][rows, times] for name in observations.keys() & {key, real_key(key)}}
            frames, own = as_floats(without_padding(picked, key)), sketches[key].unflatten(0, (size, -1))
            small = scaled(frames, own.shape[3:])[:, 1:]
            sketch_error = ((own - small).square().mean((2, 3, 4)) + ERROR_FLOOR).log().mean(1)
            augment = Augmentation(count, frames.shape[2], frames.device)
            given = augment(rows_where(swapped, own[-count:].flip(0), own[:count]).detach())
            frames = augment(frames[:count])
            squares = (self.renderer(camera, frames[:, :2], given, paths[:count], augment.mirror) - frames[:, 2:]) ** 2
            if (mask := picked.get(real_key(key))) is not None:
                mask = augment.crop(mask[:count, :1].movedim(4, 2).float()) > 0.5
                error = masked_mean(squares.flatten(2), mask.flatten(2), 2)
            else:
                error = squares.mean((2, 3, 4))
            errors.append(torch.cat([sketch_error, (error + ERROR_FLOOR).log().mean(1)]))
            has = has_field(picked, key, 2)[:, 0]
            present.append(torch.cat([has, has[:count]]))
        parts = zip(*(torch.stack(each).split([size, count], 1) for each in (errors, present)), strict=True)
        return {name: masked_mean(*part).exp() for name, part in zip(("sketch", "frames"), parts, strict=True)}

    def _anchored(self, latent: Tensor, previous: Tensor, action: Tensor, follows: Tensor) -> State:
        """Return the state at a real frame. `follows` is false at an episode's first, which no action led to."""
        state = {"latent": latent, "anchor": latent, "motion": latent - previous, "anchor_motion": latent - previous}
        state |= dict.fromkeys(ACTIONS, action) | {"action_sum": torch.zeros_like(action)}
        return state | {"follows": follows, "age": torch.zeros_like(latent[:, 0])}

    def _step(self, state: State, action: Tensor) -> tuple[Tensor, State]:
        """Return the dynamics' last hidden layer, and the entries of the state that change."""
        width, plain = self.spec.action.width, self.autoencoder.sizes[0]
        action, latent, follows = action.where(state["acted"], 0), state["latent"], state["follows"]
        earlier = rows_where(follows, state["action"], action)
        mean, std, unit = (snapshot(each) for each in (self.levels.mean, self.levels.std, self.changes.std))
        level, change = (action - mean[:width]) / std[:width], ((action - earlier) / unit[:width]).asinh()
        units = F.pad(unit[width:-1], (0, latent.shape[1] - plain), value=0.5)
        inputs = [latent, (state["motion"] / units).asinh(), level, change, state["acted"], state["text"]]
        hidden = self.embed(torch.cat([*inputs, follows[:, None]], 1))
        for block in self.blocks:
            hidden = hidden + block(normalised(hidden))
        hidden = normalised(hidden)
        values, code = torch.addcmul(latent, self.head(hidden).float(), units).split(self.autoencoder.sizes, 1)
        following = torch.cat([values, normalised(code)], 1)
        return hidden, {
            "latent": following,
            "motion": following - latent,
            "action": action,
            "earlier_action": earlier,
            "anchor_action": rows_where(follows, state["anchor_action"], action),
            "action_sum": state["action_sum"] + level,
            "follows": torch.ones_like(follows),
            "age": state["age"] + 1,
        }

    def _path(self, state: State, noise: float = 0.0) -> Tensor:
        """Return the anchor's vectors and the actions since, as the renderer's input. `noise` limits overfitting."""
        width, plain = self.spec.action.width, self.autoencoder.sizes[0]
        mean, std, unit = (snapshot(each)[:-1] for each in (self.levels.mean, self.levels.std, self.changes.std))
        start, age = state["anchor_action"], state["age"][:, None]
        levels = (torch.cat([start, state["anchor"][:, :plain].detach()], 1) - mean) / std
        levels = torch.cat([levels, state["action_sum"] / (self.horizon * age).sqrt().clamp(min=1)], 1).asinh()
        moves = [(state[name] - start) / (3 * unit[:width]) for name in ("action", "earlier_action")]
        moves.append(state["anchor_motion"][:, :plain].detach() / unit[width:])
        age = age.clamp(1, self.horizon)
        times = [1 / age, age / self.horizon, age.log()]
        noisy = levels + noise * torch.randn_like(levels) if noise else levels
        return torch.cat([noisy, torch.cat(moves, 1).asinh(), *times], 1)

    @torch.no_grad()
    def _update_units(self, values: Tensor, follows: Tensor) -> None:
        """Update the moments of the actions and vectors [B, T, D] and of their changes. Padding keeps D above 0."""
        values = F.pad(values, (0, 1))
        self.levels.update(values[:, -1])
        self.changes.update(values.diff(dim=1) * (follows & F.pad(follows[:, :-1], (1, 0)))[..., None])
