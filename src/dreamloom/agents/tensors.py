"""Any world model on a caller's own batches: encoding clips, and rolling out actions from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.conditions import with_text
from dreamloom.agents.controller import as_batch
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation, State
from dreamloom.envs import layout
from dreamloom.envs.actions import BoxActionCodec, action_parts
from dreamloom.envs.observations import named_values
from dreamloom.envs.spaces import Spaces


class Encoding(NamedTuple):
    """B clips of T frames."""

    latents: Tensor  # [B, T, N, C]
    state: State  # the model's, at the last frame


class Rollout(NamedTuple):
    """What the model predicts after each of S actions."""

    latents: Tensor  # [B, S, N, C]
    rewards: Tensor  # [B, S], the expected ones
    terminations: Tensor  # [B, S], probabilities
    observations: Observation  # [B, S, ...] for each field; empty unless decoded
    state: State  # the model's, after the last action


@torch.no_grad()
def encode(agent: Agent, spaces: Spaces, clips: Any, actions: Any, text: str | Sequence[str] | None) -> Encoding:
    fields = as_batch(clips, spaces, agent.device, axes=2)
    shapes = {np.shape(value)[:2] for _, value in named_values(clips) if np.ndim(value) > 1}
    size, length = next(each for each in shapes if each[0] * each[1] == len(next(iter(fields.values()))))
    if text is not None or agent.text_encoder is not None:
        agent = with_text(agent, "" if text is None else text, size)
    taken = torch.zeros(size, length, agent.spec.action.width, device=agent.device)
    if actions is not None or taken[:, 1:].numel():
        taken[:, 1:] = _features(actions, spaces, agent.device, size, length - 1)
    frames = [{key: value[t::length] for key, value in fields.items()} for t in range(length)]
    model, state = agent.world_model, agent.model_state_at(frames[0])
    latents = [model.features(state)]
    for t in range(1, length):
        state = model.observe(state, agent.encode(frames[t], full=True), taken[:, t])
        latents.append(model.features(state))
    return Encoding(torch.stack(latents, 1), state)


def rollout(agent: Agent, spaces: Spaces, start: Encoding | Rollout, actions: Any, decode: bool) -> Rollout:
    if not isinstance(start, Encoding | Rollout):
        raise UserError(f"A rollout starts from the result of encode or rollout, not from a {type(start).__name__}.")
    model, size, steps = agent.world_model, len(start.latents), []
    taken = _features(actions, spaces, agent.device, None if size == 1 else size, None)
    state = {name: value.repeat_interleave(len(taken) // size, 0) for name, value in start.state.items()}
    frames = []
    for action in taken.unbind(1):
        prediction, state = model.imagine(state, action)
        steps.append((model.features(state), prediction.reward, prediction.termination))
        frames.append(spaces.spec.reordered(agent.render(state), back=True) if decode else {})
    latents, rewards, terminations = (torch.stack(each, 1) for each in zip(*steps, strict=True))
    fields = [key for key in spaces.spec.observations if key in frames[0]]
    observations = {key: torch.stack([each[key] for each in frames], 1) for key in fields}
    return Rollout(latents, rewards, terminations, observations, state)


def _features(actions: Any, spaces: Spaces, device: torch.device, size: int | None, steps: int | None) -> Tensor:
    """Return the features [B, S, A] of actions in the environment's units, with any gradient that they carry.

    Discrete actions may be given as their features already: floats, with a probability for each class.
    """
    codec, field = spaces.action, spaces.spec.action
    wanted = f"actions must be [{size or 'batch'}, {'steps' if steps is None else steps}, ...] of {spaces.action_space}"
    try:
        first = layout.pick(actions, next(iter(action_parts(codec))))
        given = torch.as_tensor(first, device=device)
        leading, is_plain = given.shape[:2], first is actions
        if is_plain and field.classes and given.is_floating_point() and given.shape[2:] == (field.width,):
            features = given.float().flatten(0, 1)
        elif isinstance(codec, BoxActionCodec):
            flat = given.float().reshape(leading.numel(), field.width)
            features = codec.from_units(flat[:, spaces.spec.spaces.get("action_order") or slice(None)])
        else:
            features = field.features(torch.from_numpy(spaces.encode_actions(actions, leading)).to(device))
    except (TypeError, ValueError, RuntimeError, UserError) as error:
        raise UserError(f"{wanted}: {error}") from None
    if len(leading) < 2 or leading != (size or leading[0], leading[1] or 1 if steps is None else steps):
        raise UserError(f"{wanted}, but begin with {list(leading)}.")
    if not features.isfinite().all():
        raise UserError("The actions hold a NaN or an infinity.")
    return features.unflatten(0, leading)
