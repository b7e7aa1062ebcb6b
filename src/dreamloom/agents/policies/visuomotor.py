"""A flow policy that reads the observation itself, and learns keypoints in each camera from the actions."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.agents.policies.flow import ChunkPolicy
from dreamloom.config.typed import Length, Parts, Weight
from dreamloom.core.interfaces import TEXT, Metrics, Observation, without_padding
from dreamloom.core.spec import Field, Spec
from dreamloom.nn.blocks import RunningMoments, masked_mean, mlp, normalised, zeroed
from dreamloom.nn.flow import Flow, Network
from dreamloom.nn.pixels import Conv, coordinates, resized

SHARPNESS = 3.0  # scales the keypoints' logits, which speeds up their learning
PIXEL_UNIT = 64.0  # of 255
# The standard deviations of the augmentations: in `PIXEL_UNIT`, as a factor, and in half sides of the frame.
TINT, CONTRAST, OFFSET = 0.6, 0.1, 0.1
TINTS, TINT_SIDE = 8, 8  # the smooth colour fields of a batch, and their resolution
DRAWS = 4  # flow times for each encoded frame, since the encoder costs more than the denoiser
INSTRUCTION_WIDTH, RIDGE = 16, 1e-4


class Keypoints(nn.Module):
    """Finds points in a camera by two convolutions and a spatial softmax (Levine et al., 2016).

    Only positions leave it, so it has few ways to memorise a scene. An instruction scales its channels (FiLM).
    """

    def __init__(self, field: Field, channels: int, count: int, instruction: int, augmentation: float) -> None:
        super().__init__()
        *sides, colours = field.shape
        self.augmentation = augmentation
        self.stride = min(max(math.ceil(max(sides) / 32), min(max(sides) // 16, 4)), *sides)  # 16 to 32 cells a side
        self.colour = nn.Buffer(torch.zeros(colours))  # the mean over all pixels
        self.stem, self.middle = Conv(colours, channels, 2 * self.stride, self.stride), Conv(channels, channels)
        self.logits = Conv(channels, count, 1)
        for layer in (self.stem, self.middle, self.logits):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.film = nn.Linear(instruction, channels) if instruction else None

    def forward(self, frames: Tensor, instruction: Tensor) -> Tensor:
        """Return x and y of each keypoint, [B, 2 · count], from −2 to 2 so that their spread is about 1."""
        augments = self.training and self.augmentation > 0
        hidden = self.middle(self.stem(self._augmented(frames) if augments else self._centred(frames)).relu())
        if self.film is not None:
            hidden = hidden * (1 + self.film(instruction))[:, None, None]
        logits = self.logits(hidden.relu()).movedim(3, 1)
        with torch.autocast(frames.device.type, enabled=False):
            points = (SHARPNESS * logits.float().flatten(2)).softmax(2) @ coordinates(logits)[0].flatten(1).T
        if augments:  # Moving all points alike is what a random crop would do.
            points = points + self.augmentation * OFFSET * torch.randn_like(points[:, :1])
        return 2 * points.flatten(1)

    def _centred(self, frames: Tensor) -> Tensor:
        device = frames.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        # Whole rows broadcast several times faster than three channels do.
        return (frames.to(dtype).flatten(2) - self.colour.repeat(frames.shape[2]).to(dtype)).view_as(
            frames
        ) / PIXEL_UNIT

    def _augmented(self, frames: Tensor) -> Tensor:
        """Add smooth random colours, so that no background is worth learning, vary the contrast, and shift."""
        x, (count, height, width, colours), device = self._centred(frames), frames.shape, frames.device
        tints = self.augmentation * TINT * torch.randn(TINTS, TINT_SIDE, TINT_SIDE, colours, device=device)
        tints = resized(tints, (height, width), antialias=False).to(x.dtype).repeat(-(-count // TINTS), 1, 1, 1)
        contrast = 1 + self.augmentation * CONTRAST * torch.randn_like(x[:, :1, :1, :1])
        x = tints[:count].addcmul_(x, contrast)
        # The batch moves by less than a stride, as one block of memory. A few columns wrap around.
        down, right = torch.randint(self.stride, (2, 1), device=device)
        before, after = (each * (width + 1) * colours for each in (self.stride // 2, (self.stride - 1) // 2))
        windows = F.pad(x.flatten(), (before, after))
        return windows.unfold(0, x.numel(), colours).index_select(0, down * width + right).view_as(x)


class VisuomotorPolicy(ChunkPolicy):
    """Reads the cameras' keypoints, the other fields and the instruction. An absent field counts as zeros.

    The flow generates the standardised difference from a least-squares fit of the next action to the other fields.
    That keeps its precision where an action mostly repeats the observation, as a target position does.

    Args:
        chunk: The actions that are generated at a time.
        executed: How many of them are taken.
        frames: The observations that the policy reads.
        width: The width of the denoiser and of the critic.
        depth: The denoiser's residual blocks.
        steps: The denoising steps.
        channels: The width of each camera's convolutions.
        keypoints: The points that are located in each camera.
        augmentation: Scales the random tints, contrast and offsets of training. 0 turns all augmentation off.
    """

    reads_latents = False

    def __init__(
        self,
        spec: Spec,
        text_width: int,
        chunk: Length = 16,
        executed: Length = 4,
        frames: Length = 2,
        width: Length = 192,
        depth: Parts = 3,
        steps: Length = 4,
        channels: Length = 32,
        keypoints: Length = 16,
        augmentation: Weight = 1.0,
    ) -> None:
        others = {key: field for key, field in spec.observations.items() if field.kind != "image"}
        plain, instruction = sum(field.width for field in others.values()), INSTRUCTION_WIDTH * bool(text_width)
        super().__init__(spec, plain + instruction + 2 * keypoints * len(spec.cameras), chunk, executed, frames)
        self.others, self.plain, self.cameras, self.text_width = others, plain, spec.cameras, text_width
        self.flow, size = Flow(t_eps=0.5, pure_noise_share=0.3, num_steps=steps), chunk * spec.action.width
        self.vectors, self.texts = (RunningMoments((n,), 0.0, shared_floor=False) for n in (plain, text_width))
        self.residuals = RunningMoments((size,), 0.0)
        self.regression = nn.Buffer(torch.zeros(plain, spec.action.width))
        self.instruction = zeroed(nn.Linear(text_width, instruction, bias=False)) if text_width else None
        self.encoders: Any = nn.ModuleList(
            Keypoints(spec.observations[key], channels, keypoints, instruction, augmentation) for key in spec.cameras
        )
        self.inputs, self.trunk = nn.Linear(self.stack.size, width), nn.Sequential(nn.SiLU(), nn.Linear(width, width))
        self.noisy_input = nn.Linear(size + 1, width)
        self.blocks = nn.ModuleList(nn.Sequential(mlp(width, width, 1), nn.Linear(width, width)) for _ in range(depth))
        self.head = zeroed(nn.Linear(width, size))
        self.critic = nn.Sequential(mlp(self.stack.size, width, 1), zeroed(nn.Linear(width, 1)))

    @torch.no_grad()
    def calibrate(self, batches: Iterable[tuple[Observation, Tensor, Tensor]]) -> None:
        """Fit the units and the regression to observations with their `chunks` and `known`. Loaded ones are kept."""
        if self.residuals.count:
            return
        parts = []
        for number, (observation, chunks, known) in enumerate(batches, 1):
            for key, encoder in zip(self.cameras, self.encoders, strict=True):
                encoder.colour.lerp_(without_padding(observation, key).float().mean((0, 1, 2)), 1 / number)
            parts.append((self._vectors(observation), observation.get(TEXT, chunks[:, 0, :0]), chunks, known))
        vectors, texts, chunks, known = map(torch.cat, zip(*parts, strict=True))
        if texts.any():
            self.texts.update(texts[texts.any(1)])
        if self.plain:
            self.vectors.update(vectors)
        x = self.vectors(vectors)
        covariance = x.T @ x / len(x) + RIDGE * torch.eye(self.plain, device=x.device)
        self.regression.copy_(torch.linalg.solve(covariance.cpu(), (x.T @ chunks[:, 0] / len(x)).cpu()))
        residuals, known = chunks.flatten(1) - self._base(x), known.flatten(1)
        self.residuals.update(residuals.where(known, masked_mean(residuals, known, 0)))

    def encode(self, observation: Observation) -> Tensor:
        vectors = self.vectors(self._vectors(observation))
        instruction = vectors[:, :0]
        if self.instruction is not None:  # Embeddings of similar sentences differ little, so only that part is read.
            text, spread = observation[TEXT], self.texts.variance.sum().sqrt().clamp(min=1)
            instruction = self.instruction(4 * (text - self.texts.mean) / spread * (text != 0).any(1, keepdim=True))
        cameras = zip(self.cameras, self.encoders, strict=True)
        points = [encoder(without_padding(observation, key), instruction) for key, encoder in cameras]
        return torch.cat([vectors, instruction.float(), *points], 1)

    def value(self, hidden: Tensor) -> Tensor:
        return self.returns.restore(self.critic(hidden[..., : self.stack.size].detach())[..., 0].float())

    def generate(self, features: Tensor, noisy: bool) -> Tensor:
        base = self._base(features)
        residual = self.flow.sample(
            self._network(features), torch.randn_like(base) if noisy else torch.zeros_like(base)
        )
        return self.action.clip((base + self.residuals.restore(residual)).unflatten(1, (self.chunk, -1)))

    def losses(self, features: Tensor, chunks: Tensor, known: Tensor) -> Metrics:
        known = known.flatten(1).expand(DRAWS, -1, -1)
        residuals = self.residuals(chunks.flatten(1) - self._base(features).detach()) * known
        return {"flow": masked_mean(self.flow.loss(self._network(features), residuals, time_dims=2)[0], known)}

    def _vectors(self, observation: Observation) -> Tensor:
        parts = [field.features(without_padding(observation, key)) for key, field in self.others.items()]
        if parts:
            return torch.cat(parts, 1)
        return self.regression.new_zeros(observation[self.cameras[0]].shape[0], 0)

    def _base(self, features: Tensor) -> Tensor:
        """Return the regression's action, repeated over a flat chunk. It is not rounded to bfloat16."""
        return (features[:, : self.plain, None] * self.regression).sum(1).repeat(1, self.chunk)

    def _network(self, features: Tensor) -> Network:
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 would round a position to a 128th.
            condition = self.inputs(features)
        condition = self.trunk(condition)

        def network(x_t: Tensor, t: Tensor) -> Tensor:
            hidden = condition + self.noisy_input(torch.cat([x_t, t], -1))
            for block in self.blocks:
                hidden = hidden + block(normalised(hidden))
            return self.head(hidden)

        return network
