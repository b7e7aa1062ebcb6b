"""The agent: the one place that encodes observations, carries recurrent state and acts."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from dreamloom.agents.imagined_env import ImaginedEnv
from dreamloom.agents.rollout import PolicyActor, burn_in, masked
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import LATENT, TEXT, Actor, Imagine, Observation, Start, State, replace_rows
from dreamloom.core.spec import Spec
from dreamloom.models.adapters import EncoderInfo, as_world_model
from dreamloom.nn.pretrained.hub import TextEncoder

MODEL, ACTION = "model/", "previous_action"  # in an agent's state, beside the actor's own keys


class PolicyOutput(NamedTuple):
    distribution: Any
    value: Tensor
    state: Tensor


@dataclass
class Agent:
    """An actor with the autoencoder and the world model that it needs.

    `modules` holds those of "autoencoder", "world_model" and "policy" that the run has. A model-free agent has no
    world model, a model that trains its own encoder has no autoencoder, and recordings without rewards give no policy.
    """

    spec: Spec
    device: torch.device
    modules: dict[str, nn.Module]
    text_encoder: TextEncoder | None = None
    temperature: float = 1.0
    planner: Actor | None = None  # acts in place of the policy
    scene: State = field(default_factory=dict)  # the real environment's `Batch.scene`, as a batch of one
    target: "Agent | None" = None  # in training, the agent made of EMA weights

    def __post_init__(self) -> None:
        self.autoencoder: Any = self.modules.get("autoencoder")
        self.encoder_info = EncoderInfo(self.autoencoder)
        dynamics = self.modules.get("world_model")
        self.world_model: Any = None if dynamics is None else as_world_model(dynamics, self.autoencoder, self.spec)
        self.policy = cast(Any, self.modules.get("policy"))
        own_actor = None if self.policy is None else PolicyActor(self.policy, self.spec, self.temperature)
        self.actor = self.planner or own_actor
        self._own_features = self.world_model is not None and self.world_model.info.feature_shape is not None
        # A policy that reads only the observation or the autoencoder's latent acts without running the world model.
        reads_features = self._own_features and (self.policy is None or self.policy.reads_latents)
        self._observes = self.actor is not None and (reads_features or self.actor.reads_model_state)
        self._text_width: int = getattr(self.policy, "text_width", 0)

    def with_modules(self, modules: Mapping[str, nn.Module]) -> "Agent":
        """Return the agent with other copies of its modules, such as their EMAs."""
        return dataclasses.replace(self, modules={name: modules.get(name, own) for name, own in self.modules.items()})

    # Acting in a real environment

    def initial_state(self, batch: int) -> State:
        state = self.actor.initial_state(batch) if self.actor else {}
        if self._observes:
            state |= {MODEL + name: value for name, value in self._initial_model_state(batch).items()}
            state[ACTION] = torch.zeros(batch, self.spec.action.width)
        elif self._text_width:
            state[MODEL + "text"] = self.scene.get("text", torch.zeros(1, self._text_width)).expand(batch, -1)
        return {name: to_device(value, self.device) for name, value in state.items()}

    def reset(self, state: State, first: Tensor) -> State:
        """Reset the state of the rows in which an episode begins."""
        if first.device.type == "cpu" and not first.any():
            return state
        return replace_rows(state, to_device(first, self.device), self.initial_state(len(first)))

    @torch.no_grad()
    def act(self, observation: Observation, state: State, deterministic: bool = False) -> tuple[Tensor, State]:
        assert self.actor is not None
        features, model_state = self.observe(observation, state)
        action, actor_state = self.actor.act(features, model_state, state, deterministic)
        return action, self.next_state(actor_state, model_state, action)

    def observe(self, observation: Observation, state: State) -> tuple[Observation, State]:
        """Return the actor's input and the world model's next state, of which it may need only the text."""
        model_state = {name.removeprefix(MODEL): value for name, value in state.items() if name.startswith(MODEL)}
        observation = observation | self._instruction(model_state)
        if self._observes or self.policy is None or self.policy.reads_latents:
            observation = self.encode(observation)
        if not self._observes:
            return observation, model_state
        model_state = self.world_model.observe(model_state, observation, state[ACTION])
        return observation | {LATENT: self.world_model.features(model_state)}, model_state

    def next_state(self, actor_state: State, model_state: State, action: Tensor) -> State:
        state = actor_state | {MODEL + name: value for name, value in model_state.items()}
        return state | {ACTION: self.spec.action.features(action)} if self._observes else state

    def _instruction(self, model_state: State) -> Observation:
        return {TEXT: model_state["text"]} if self._text_width else {}

    # Encoding and decoding

    @torch.no_grad()
    def encode(self, observation: Observation, full: bool = False) -> Observation:
        """Add the autoencoder's latent to a real observation that has none yet. Only a `full` one can be decoded."""
        if self.autoencoder is None or LATENT in observation:
            return observation
        return observation | {LATENT: (self.autoencoder.encode if full else self.policy_latent)(observation)}

    def policy_latent(self, observation: Observation) -> Tensor:
        """Return the latent that training caches, which is the compact one if the autoencoder has that."""
        encoder = self.autoencoder
        return encoder.encode_compact(observation) if self.encoder_info.compact_shape else encoder.encode(observation)

    def decode(self, output: Observation) -> Observation:
        """Turn the output of `WorldModel.decode`, with any leading dimensions, into the environment's fields."""
        if self.autoencoder is None:
            return output
        fields = self.autoencoder.decode(output[LATENT].flatten(0, -3))
        return {key: value.unflatten(0, output[LATENT].shape[:-2]) for key, value in fields.items()}

    def render(self, model_state: State) -> Observation:
        return self.decode(self.world_model.decode(model_state))

    @torch.no_grad()
    def allowed(self, model_state: State) -> Tensor | None:
        """Return the action mask that the world model predicts, if the environment has one."""
        return self.spec.allowed(self.render(model_state)) if self.spec.mask_key else None

    def reconstruct(self, observation: Observation) -> Observation:
        if self.autoencoder is not None:
            return self.decode(self.encode(observation, full=True))
        if (own := self.world_model.info.autoencoder) is not None:
            return own.decode(own.encode(observation))
        return self.render(self.model_state_at(observation))

    # Imagining

    def model_state_at(self, observation: Observation) -> State:
        """Return the world model's state at an episode's first observation."""
        batch = len(next(iter(observation.values())))
        no_action = torch.zeros(batch, self.spec.action.width, device=self.device)
        encoded = self.encode(observation, full=True)
        return self.world_model.observe(self._initial_model_state(batch), encoded, no_action)

    def imagined_env(self, imagine: Imagine, sample_starts: Callable[[], State], horizon: int) -> ImaginedEnv:
        """Return the world model as an environment for the policy, decoded if the policy reads pixels."""
        return ImaginedEnv(self.world_model, imagine, self.spec.action, sample_starts, horizon, self._policy_input)

    def evaluate_policy(self, model_state: State, policy_state: Tensor | None = None) -> PolicyOutput:
        """Run the policy on an imagined state. Without `policy_state`, it first burns in on the model's history."""
        carry = burn_in(self.policy, self.policy_history(model_state, newest=policy_state is not None))
        hidden, state = self.policy(carry.observation, carry.state if policy_state is None else policy_state)
        distribution = masked(self.policy.distribution(hidden), self.allowed(model_state))
        return PolicyOutput(distribution, self.policy.value(hidden), state)

    def policy_history(self, model_state: State, newest: bool = False) -> Start:
        """Return the recent frames of an imagined state, or only the `newest`, in the form that the policy reads."""
        frames, mask = self.world_model.history(model_state)
        if self._own_features and not self.policy.reads_latents:
            frames, mask = {key: value[:, None] for key, value in self.render(model_state).items()}, mask[:, -1:]
        else:
            kept = slice(-1 if newest else 0, None)
            frames, mask = self._policy_input({LATENT: frames[LATENT][:, kept]}), mask[:, kept]
        text = {key: value[:, None].expand(*mask.shape, -1) for key, value in self._instruction(model_state).items()}
        return Start(frames | text, mask)

    def _policy_input(self, features: Observation) -> Observation:
        return features if self.policy is None or self.policy.reads_latents else self.decode(features)

    def _initial_model_state(self, batch: int) -> State:
        scene = {name: value.expand(batch, *value.shape[1:]) for name, value in self.scene.items()}
        state = self.world_model.initial_state(batch, scene)
        return {name: to_device(value, self.device) for name, value in state.items()}
