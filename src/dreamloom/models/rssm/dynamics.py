"""The recurrent core: h′ = GRU(h, z, a), a prior p(z′ | h′) and a posterior q(z′ | h′, observation)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.models.rssm.layers import Widths, activation, normed_mlp

GROUPS, UNIMIX = 32, 0.01  # categorical latents, and the share of a uniform distribution in each


class Linears(NamedTuple):
    """One tensor for each of the four linear layers that run at every observed step."""

    latent: Tensor
    gates: Tensor
    hidden: Tensor
    posterior: Tensor


class _SharedGradient(torch.autograd.Function):
    """Passes on `addends` [T, B, N], to which a layer adds x·Wᵀ at each step with W detached, and gives W its gradient.

    That takes one large product of all steps' `inputs`, where autograd would take T small ones and add them up.
    """

    @staticmethod
    def forward(context: Any, addends: Tensor, weight: Tensor, inputs: list[Tensor]) -> Tensor:
        context.inputs = inputs  # It is filled as the steps run.
        return addends.view_as(addends)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], gradients[0].flatten(0, 1).T @ torch.cat(context.inputs), None


def probabilities(logits: Tensor) -> Tensor:
    """Return [B, GROUPS, classes]. The uniform share keeps the KL divergence finite."""
    shares = logits.float().unflatten(-1, (GROUPS, -1)).softmax(-1)
    return (1 - UNIMIX) * shares + UNIMIX / shares.shape[-1]


def sample(shares: Tensor, uniform: Tensor | None) -> Tensor:
    """Return one-hot samples [B, GROUPS · classes] by the inverse CDF, or the modes without `uniform` [B, GROUPS]."""
    if uniform is None:
        index = shares.argmax(-1, keepdim=True)
    else:
        index = (shares.detach().cumsum(-1)[..., :-1] < uniform[..., None]).sum(-1, keepdim=True)
    return (index == torch.arange(shares.shape[-1], device=shares.device)).flatten(-2).float()


class Dynamics(nn.Module):
    def __init__(self, actions: int, widths: Widths) -> None:
        super().__init__()
        width, recurrent, latent = widths.hidden, widths.recurrent, GROUPS * widths.classes
        self.action = nn.Linear(max(actions, 1), width)  # Recordings may have no actions.
        shapes = (width, latent), (3 * recurrent, width + recurrent), (width, recurrent), (latent, width)
        self.weights = nn.ParameterList(torch.randn(shape) / shape[1] ** 0.5 for shape in shapes)
        self.gate_bias, self.posterior_bias = (
            nn.Parameter(torch.zeros(3 * recurrent)),
            nn.Parameter(torch.zeros(latent)),
        )
        self.input_activation, self.posterior_activation = activation(width), activation(width)
        self.gate_norm = nn.LayerNorm(3 * recurrent, eps=1e-4, bias=False)
        self.prior = nn.Sequential(normed_mlp(recurrent, width, 1), nn.Linear(width, latent))

    def addends(self, action: Tensor, embedding: Tensor) -> Linears:
        """Return what is added to each layer's product: all that does not depend on the previous step."""
        shape, dtype = action.shape[:-1], embedding.dtype
        gates, posterior = (each.to(dtype).expand(*shape, -1) for each in (self.gate_bias, self.posterior_bias))
        return Linears(self._embedded(action), gates, embedding, posterior)

    def observe(
        self, weights: Linears, addends: Linears, h: Tensor, z: Tensor, uniform: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Linears]:
        """Return the next h and z, the posterior, and each layer's input. z has straight-through gradients."""
        z = z.to(weights.latent.dtype)
        h, joined = self._recur(weights, addends.latent, addends.gates, h, z)
        rounded = h.to(z.dtype)
        hidden = self.posterior_activation(F.linear(rounded, weights.hidden) + addends.hidden).to(z.dtype)
        posterior = probabilities(F.linear(hidden, weights.posterior) + addends.posterior)
        following = sample(posterior, uniform) + (posterior - posterior.detach()).flatten(1)
        return h, following, posterior, Linears(z.detach(), joined.detach(), rounded.detach(), hidden.detach())

    def predict(self, weights: Linears, h: Tensor, z: Tensor, action: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next h, and a z from the prior."""
        h = self._recur(weights, self._embedded(action), self.gate_bias, h, z.to(weights.latent.dtype))[0]
        prior = probabilities(self.prior(h))
        z = sample(prior, uniform)
        return h, z + (prior - prior.detach()).flatten(1) if prior.requires_grad else z

    def observe_sequence(
        self, step: Callable[..., Any], h: Tensor, z: Tensor, actions: Tensor, embeddings: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return h, z and the posterior at each of [T, B] frames. `step` is `restart_and_observe`, maybe compiled."""
        inputs: list[list[Tensor]] = [[] for _ in self.weights]
        shared = zip(self.addends(actions, embeddings), self.weights, inputs, strict=True)
        addends = [_SharedGradient.apply(*each).unbind() for each in shared]
        weights, uniform = self.detached(embeddings.dtype), torch.rand(*first.shape, GROUPS, device=first.device)
        # The first step's inputs are made like the others', so that one compiled function serves all.
        h, z, results = h.detach().requires_grad_(), z.detach().requires_grad_(), []
        for keep, noise, *added in zip((~first[..., None]).float(), uniform, *addends, strict=True):
            h, z, posterior, read = step(weights, Linears(*added), h, z, keep, noise)
            results.append((h, z, posterior))
            for own, value in zip(inputs, read, strict=True):
                own.append(value)
        h, z, posterior = (torch.stack(each) for each in zip(*results, strict=True))
        return h, z, posterior

    def restart_and_observe(
        self, weights: Linears, addends: Linears, h: Tensor, z: Tensor, keep: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Linears]:
        return self.observe(weights, addends, h * keep, z * keep, uniform)

    def detached(self, dtype: torch.dtype) -> Linears:
        """Return the weights, cast once for a whole sequence."""
        return Linears(*(weight.detach().to(dtype) for weight in self.weights))

    def _embedded(self, action: Tensor) -> Tensor:
        return self.action(action if action.shape[-1] else F.pad(action, (0, 1)))

    def _recur(self, weights: Linears, action: Tensor, bias: Tensor, h: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next h and the gates' input. The update gate starts mostly closed."""
        x = self.input_activation(F.linear(z, weights.latent) + action)
        joined = torch.cat([x.to(z.dtype), h.to(z.dtype)], 1)
        reset, candidate, update = self.gate_norm(F.linear(joined, weights.gates) + bias).float().chunk(3, 1)
        return h.lerp((reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid()), joined
