"""The networks of soft actor-critic (Haarnoja et al., 2018). The algorithm `off_policy` trains them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.config.typed import Fraction, Length, Parts
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import LATENT, Observation
from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import mlp, normalised, zeroed
from dreamloom.nn.heads import ActionHead

CRITICS = 2
VALUE_GAIN = 10.0  # Values reach 1 / (1 − γ) reward units, which a plain output layer would take long to grow to.


class Critics(nn.Module):
    """Independent MLPs with layer norm, computed together. The output is [CRITICS, B, outputs] and starts at zero."""

    def __init__(self, inputs: int, width: int, depth: int, outputs: int) -> None:
        super().__init__()
        shapes = [(inputs, width), *[(width, width)] * (depth - 1)]
        hidden = [(2 * torch.rand(CRITICS, *shape) - 1) / math.sqrt(shape[0]) for shape in shapes]
        self.weights = nn.ParameterList([*hidden, torch.zeros(CRITICS, width, outputs)])
        biases = [(2 * torch.rand(CRITICS, 1, width) - 1) / math.sqrt(size) for size, _ in shapes]
        self.biases = nn.ParameterList([*biases, torch.zeros(CRITICS, 1, outputs)])

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(CRITICS, -1, -1)
        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        for weight, bias in hidden:
            x = normalised(torch.baddbmm(bias, x, weight)).relu_()
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 would round a value by about a step's reward.
            return VALUE_GAIN * torch.baddbmm(last_bias, x.float(), last_weight)


class SoftActorCritic(nn.Module):
    """An actor, twin action-value critics and the entropy's temperature. Values are in units of `reward_scale`.

    Args:
        width: The width of the critics.
        depth: The hidden layers of the actor and of each critic.
        actor_width: The width of the actor.
        actor_decay: The EMA decay of the actor that is evaluated and exported. `training.ema_decay` is the critics'.
    """

    reads_latents, trained_by = True, "off_policy"

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        width: Length = 128,
        depth: Parts = 2,
        actor_width: Length = 128,
        actor_decay: Fraction = 0.999,
    ) -> None:
        super().__init__()
        size, self.action = math.prod(latent_shape), spec.action
        # Training never reads the actor's EMA, so it can be slow. It is the policy that is evaluated and exported.
        self.ema_decays = {"actor": actor_decay}
        self.head = ActionHead(spec.action, "tanh_normal", "state", None)
        self.actor = nn.Sequential(mlp(size, actor_width, depth), zeroed(nn.Linear(actor_width, self.head.size)))
        inputs, outputs = (size, 1 + spec.action.width) if spec.action.classes else (size + spec.action.width, 1)
        self.critic = Critics(inputs, width, depth, outputs)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.1)))
        self.reward_scale = nn.Buffer(torch.ones(()))

    def initial_state(self, batch: int) -> Tensor:
        return torch.zeros(batch, 0, device=self.reward_scale.device)

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        if not observation[LATENT].shape[-1]:
            raise UserError(
                "The policy was given a batch's latents, which are empty since stage_2 trains its own encoder. "
                "Give it the world model's features, or use the recipe 'control-imagination'."
            )
        return observation[LATENT].flatten(1).float(), state

    def distribution(self, hidden: Tensor) -> Any:
        return self.head(self.actor(hidden))

    def value(self, hidden: Tensor) -> Tensor:
        """Return the value of the likeliest action, in the environment's units."""
        action = self.action.features(self.distribution(hidden).mode)
        return self.q(hidden, action).mean(0) * self.reward_scale

    def q(self, hidden: Tensor, action: Tensor) -> Tensor:
        """Return the values [CRITICS, B] of the action's features. For probabilities, that is the expected value."""
        if not self.action.classes:
            return self.critic(torch.cat([hidden, action], 1))[..., 0]
        baseline, advantages = self.advantages(hidden)
        return baseline + (advantages * action).sum(2)

    def advantages(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two streams of a duelling critic (Wang et al., 2016), [CRITICS, B] and [CRITICS, B, A]."""
        output = self.critic(hidden)
        return output[..., 0], (output[..., 1:] - output[..., 1:].mean(2, keepdim=True)) / math.sqrt(VALUE_GAIN)
