"""A transformer world model over the tokens of several cameras."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Length, Limit, Parts, PartsOrZero, Positive, Weight
from dreamloom.core.interfaces import Batch, Metrics, Prediction, State
from dreamloom.core.spec import Spec
from dreamloom.models.fields import LatentLayout
from dreamloom.nn.blocks import masked_mean, mlp, snapshot, zeroed
from dreamloom.nn.flow import Flow, Network
from dreamloom.nn.outcomes import RewardTerminationHead
from dreamloom.nn.transformer import ModulatedBlock, Modulation, TimeTokens, check_heads, rms_norm, rotation_by

OUTCOME_WIDTH = 64
SCALE_RATE = 0.005


class VideoTransformer(nn.Module):
    """A causal trunk encodes each frame with its action, and a flow head denoises the change to the next frame.

    The trunk attends over all cameras of the last `context` frames, and modulates the head for each token.
    The trunk's input is never a flow sample, so its keys and values can be cached and a sequence trains all its steps.
    M counts tokens here: one for each cell of a camera, and one for each other field.

    Args:
        context: The frames that a block attends to. In navigation, `dataset.params.context_size` sets it.
        steps: The transitions in a training sequence, at least `context`.
        hidden_size: The widths of the trunk and the head.
        depth: The blocks of the trunk and the head.
        num_heads: The attention heads of the trunk and the head.
        mlp_ratio: The width of the MLPs, relative to `hidden_size`.
        context_noise: The mean noise on the context in training, in standard deviations of the one-step change.
        outcome_weight: The weight of the reward and termination losses.
    """

    def __init__(
        self,
        spec: Spec,
        layout: LatentLayout,
        flow: Flow,
        text_width: int,
        text_dropout: float,
        context: Length = 4,
        steps: Length = 5,
        hidden_size: tuple[Length, Length] = (192, 192),
        depth: tuple[Parts, PartsOrZero] = (3, 1),
        num_heads: tuple[Parts, Parts] = (4, 4),
        mlp_ratio: Annotated[Positive, Limit(64)] = 4.0,
        context_noise: Weight = 0.1,
        outcome_weight: Weight = 0.1,
    ) -> None:
        super().__init__()
        for size, heads in zip(hidden_size, num_heads, strict=True):
            check_heads(size, heads, "stage_2.params.hidden_size and num_heads", multiple=8)
        self.flow, self.context, self.window = flow, context, max(steps, context) + 1
        self.context_noise, self.outcome_weight, self.text_dropout = context_noise, outcome_weight, text_dropout
        tokens, self.latent_shape, (width, head_width) = layout.tokens(), layout.shape, hidden_size
        size = layout.shape[1]
        self.noise_shape = (len(tokens), size)
        channels = torch.zeros(len(tokens), size, dtype=torch.bool)
        for index, token in enumerate(tokens):
            channels[index, token.channels] = True
        self.rows = nn.Buffer(torch.tensor([token.row for token in tokens]), persistent=False)
        self.channels = nn.Buffer(channels, persistent=False)
        self.change_sums = nn.Buffer(torch.zeros(2, size))  # per channel: squared change, count
        cells = torch.tensor([token.cell for token in tokens])
        self.rope, self.head_rope = (VideoRope(cells, w // h) for w, h in zip(hidden_size, num_heads, strict=True))
        self.places = nn.Parameter(0.5 * torch.randn(1, len(tokens), width))  # embeds camera and position
        self.embed, self.embed_change, self.embed_ray = (nn.Linear(each, width) for each in (size, size, 6))
        self.condition = nn.Sequential(mlp(3 * spec.action.width + text_width + 1, width, 1), nn.Linear(width, width))
        self.trunk = nn.ModuleList(ModulatedBlock(width, num_heads[0], mlp_ratio, width) for _ in range(depth[0]))
        self.time = TimeTokens(width, 0)
        self.widen = nn.Identity() if width == head_width else nn.Linear(width, head_width)
        self.head_embed = nn.Linear(size, head_width, bias=False)
        self.head = nn.ModuleList(ModulatedBlock(head_width, num_heads[1], mlp_ratio, width) for _ in range(depth[1]))
        self.before_output = Modulation(width, head_width, gated=False)
        self.output = zeroed(nn.Linear(head_width, size + 1))
        self.outcome_inputs = nn.ModuleDict(
            {"hidden": nn.Linear(width, OUTCOME_WIDTH), "change": nn.Linear(size, OUTCOME_WIDTH)}
        )
        self.outcome = RewardTerminationHead(OUTCOME_WIDTH, OUTCOME_WIDTH)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return the loss over every step of the sequence, each with its own flow time."""
        scene, steps = batch.scene, batch.mask[:, :-1]
        real = self._tokens(scene["real"][:, None])
        tokens = self._tokens(batch.latents.where(scene["real"][:, None], 0))
        frames, changes = tokens[:, :-1], tokens.diff(dim=1)
        if self.training:
            self._update_scale(changes, real & steps[..., None, None])
            kept = torch.rand_like(scene["rays"][:, 0, :1]) >= self.text_dropout
            scene = scene | {"text": scene["text"] * kept}
        scale, seen = self.scale, frames
        if self.training and self.context_noise:  # Noise augmentation, for errors in rollouts.
            level = 2 * self.context_noise * torch.rand_like(frames[..., :1, :1])
            seen = torch.addcmul(frames, torch.randn_like(frames), level * scale * real)
        hidden = self._read(seen, batch.actions, steps, scene)[0]
        errors, estimate = self.flow.loss(self._denoiser(hidden, frames, real), changes / scale, time_dims=2)
        present = real.any(3)
        rewarded = steps & scene["rewarded"][:, None]
        events = self._outcome_input(hidden, estimate.detach(), real)
        reward_loss, termination_loss = self.outcome.errors(events, batch.rewards * rewarded, batch.terminated)
        terms = {
            "flow": masked_mean(masked_mean(errors, real, 3), present & steps[..., None]),
            "reward": masked_mean(reward_loss, rewarded),
            "termination": masked_mean(termination_loss, steps),
        }
        return terms["flow"] + self.outcome_weight * (terms["reward"] + terms["termination"]), terms

    def prefill(self, batch: Batch) -> State:
        """Return the episode conditions, and the key-value cache of all context frames but the last."""
        frames = self._tokens(batch.latents.where(batch.scene["real"][:, None], 0))
        actions = F.pad(batch.actions, (0, 0, 0, 1))  # A one-frame context has no action.
        kept = slice(0, max(self.context - 1, 1))
        cache = _stack_cache(self._read(frames[:, kept], actions[:, kept], batch.mask[:, kept], batch.scene)[1])
        cache = cache[:, :, :, : (self.context - 1) * len(self.rows)]
        return batch.scene | {"cache": cache, "seen": batch.mask[:, :-1]}

    def predict(
        self, latents: Tensor, actions: Tensor, memory: State, sample_reward: bool = False, noise: Tensor | None = None
    ) -> Prediction:
        """Sample the next step. Only the newest frame passes through the trunk."""
        real = self._tokens(memory["real"][:, None])
        frames = self._tokens(latents[:, -2:].where(memory["real"][:, None], 0))
        seen = F.pad(memory["seen"], (0, 1), value=True)
        hidden, cache = self._read(frames, actions[:, -2:], seen, memory, memory["cache"])
        last = frames[:, -1:]
        noise = torch.randn_like(last) if noise is None else noise[:, None]
        change = self.flow.sample(self._denoiser(hidden, last, real), noise).where(real, 0)
        outcome = self.outcome.predict(self._outcome_input(hidden, change, real)[:, 0], sample_reward)
        tokens = torch.addcmul(last, change, self.scale)[:, 0]
        latent = tokens.new_zeros(tokens.shape[0], *self.latent_shape).index_add(1, self.rows, tokens)
        memory = memory | {"cache": _stack_cache(cache)[:, :, :, len(self.rows) :], "seen": seen[:, 1:]}
        return Prediction(latent, *outcome, memory=memory)

    @property
    def scale(self) -> Tensor:
        """The root mean square change [C] of each channel in one step, clamped to at least 5% of its mean."""
        squares, count = snapshot(self.change_sums)
        scale = (squares / count.clamp(min=1e-12)).sqrt()
        floor = 0.05 * scale.mean()
        return scale.clamp(min=floor).where(floor > 0, 1.0)

    @torch.no_grad()
    def _update_scale(self, changes: Tensor, real: Tensor) -> None:
        sums = torch.stack([changes.square().where(real, 0).sum((0, 1, 2)), real.sum((0, 1, 2))])
        self.change_sums.lerp_(sums, SCALE_RATE)

    def _tokens(self, latents: Tensor) -> Tensor:
        """Map [B, T, N, C] to [B, T, M, C]. Fields that share a row get a token each, with other channels zeroed."""
        return latents.index_select(2, self.rows) * self.channels

    def _read(
        self, frames: Tensor, actions: Tensor, seen: Tensor, scene: State, cache: Tensor | None = None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """Return the trunk's output [B, T, M, width], and the keys and values that each block attended to.

        With a `cache` only the last frame is new. `seen` [B, T] covers the cached frames too.
        """
        acted = scene["acted"][:, None]
        actions = actions.where(acted, 0)
        changes, deltas = (each.diff(dim=1, prepend=each[:, :1]) for each in (frames, actions))
        follows = F.pad(seen[:, :-1], (1, 0))[:, -frames.shape[1] :, None] & (self.context > 1)
        changes, deltas = changes * (follows[..., None] / self.scale), deltas * follows
        if cache is not None:
            frames, changes, actions, deltas, follows = (x[:, -1:] for x in (frames, changes, actions, deltas, follows))
        constants = [each.expand(-1, frames.shape[1], -1) for each in (acted, scene["text"][:, None])]
        condition = self.condition(torch.cat([3 * actions, 3 * deltas, *constants, follows], 2))[:, :, None]
        place = self.places + self.embed_ray(scene["rays"].asinh())  # The origin may be in any unit.
        hidden = (self.embed(frames) + self.embed_change(changes) + place[:, None] + condition).float()
        present = self._tokens(scene["real"][:, None]).any(3)
        visible, rotation = self._attention_mask(seen, present, frames.shape[1]), self.rope(seen.shape[1])
        condition = F.silu(condition)
        caches = [[] if cache is None else list(cache[:, index].unbind(1)) for index in range(len(self.trunk))]
        for block, keys_and_values in zip(self.trunk, caches, strict=True):
            hidden = block(hidden, condition, rotation, visible, keys_and_values)
        return rms_norm(hidden), caches

    def _attention_mask(self, seen: Tensor, present: Tensor, new: int) -> Tensor:
        """Return the attention mask [B, 1, new·M, T·M]. Padding before an episode is attended to only by itself."""
        times = torch.arange(seen.shape[1], device=seen.device)
        age = times[-new:, None] - times
        frames = (age == 0) | ((age > 0) & (age < self.context) & seen[:, None])
        visible = frames[:, :, None, :, None] & present[:, :, None, None]
        return visible.expand(-1, -1, len(self.rows), -1, -1).flatten(3).flatten(1, 2)[:, None]

    def _denoiser(self, hidden: Tensor, frames: Tensor, real: Tensor) -> Network:
        """Return the head, which predicts change = new − gate × old token.

        A gate of 0 or 1 copies or erases a token, even if the head has fewer channels than the token.
        """
        start, rotation, scale = self.widen(hidden), self.head_rope(1), self.scale
        visible = real.any(3).expand(-1, hidden.shape[1], -1).flatten(0, 1)[:, None, None]

        def network(x_t: Tensor, t: Tensor) -> Tensor:
            modulation = F.silu(hidden + self.time(t)[0]).flatten(0, 1)
            state = (start + self.head_embed((1 - t) * x_t.where(real, 0))).float().flatten(0, 1)
            for block in self.head:
                state = block(state, modulation, rotation, visible)
            output = self.output(self.before_output(state, modulation)[0]).float().unflatten(0, hidden.shape[:2])
            new, gate = output.split([output.shape[3] - 1, 1], 3)
            change = torch.addcmul(new, (gate + (0.1 * scale.mean()).log()).sigmoid(), frames / scale, value=-1)
            return change if self.flow.prediction == "x" else (x_t - change) / t.clamp(min=1e-3)

        return network

    def _outcome_input(self, hidden: Tensor, change: Tensor, real: Tensor) -> Tensor:
        features = self.outcome_inputs["hidden"](hidden) + self.outcome_inputs["change"](change.where(real, 0))
        return masked_mean(F.silu(features), real.any(3, keepdim=True), 2)


def _stack_cache(pairs: list[list[Tensor]]) -> Tensor:
    """Stack each block's keys and values into a cache [B, blocks, 2, tokens, heads, C]."""
    return torch.stack([each.float() for pair in pairs for each in pair], 1).unflatten(1, (-1, 2))


class VideoRope(nn.Module):
    """3-D RoPE: a quarter of a head's channel pairs each rotate by row, column and frame, and a quarter do not."""

    def __init__(self, cells: Tensor, head_width: int) -> None:
        """`cells` [M, 2] has each token's row and column."""
        super().__init__()
        count = head_width // 8
        frequencies = 20.0 ** -(torch.arange(count) / count)
        self.angles = nn.Buffer(F.pad((cells[..., None] * frequencies).flatten(1), (0, 2 * count)), persistent=False)
        self.frame_angles = nn.Buffer(F.pad(frequencies, (2 * count, count)), persistent=False)

    def forward(self, frames: int) -> tuple[Tensor, Tensor]:
        times = torch.arange(frames, device=self.frame_angles.device)[:, None, None]
        return rotation_by((self.angles + times * self.frame_angles).flatten(0, 1))
