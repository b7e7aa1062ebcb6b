"""The policy and one step of the world model as ONNX files."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dreamloom.agents.agent import MODEL, Agent
from dreamloom.agents.rollout import masked
from dreamloom.agents.simulator import Simulator, random_observation
from dreamloom.core.interfaces import LATENT, Batch
from dreamloom.data.store import observation_name
from dreamloom.envs.actions import BoxActionCodec, CompositeActionCodec, action_parts
from dreamloom.envs.codecs import Codec
from dreamloom.envs.observations import ObservationReader, resized, state_parts
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)

INITIAL_STATE = "initial_state.npz"
TRACED_BATCH, TOLERANCE = 2, 1e-4


class Graph(NamedTuple):
    """A written file, as the model card describes it."""

    file: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    difference: float | None  # from torch, where ONNX Runtime is installed


class Frames(NamedTuple):
    """The form in which `policy.onnx` takes pictures."""

    sizes: dict[str, tuple[int, int]]  # the source's, of the cameras that the import resized. They take any size.
    floats: bool = False  # from 0 to 1, in place of uint8
    channels_first: bool = False


AS_STORED = Frames({})


class Exportable(nn.Module):
    """A function of named tensors, each with the batch first."""

    file: str
    outputs: tuple[str, ...]
    example: dict[str, Tensor]
    free_axes: dict[str, dict[int, str]]  # of inputs, beside the batch

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        return self.compute(dict(zip(self.example, values, strict=True)))

    def compute(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        raise NotImplementedError


class PolicyStep(Exportable):
    file = "policy.onnx"
    outputs: tuple[str, ...] = ("action", "value", "next_state")

    def __init__(self, agent: Agent, spaces: Spaces, frames: Frames = AS_STORED) -> None:
        super().__init__()
        self.agent, self.codec, self.parts, self.frames = agent, spaces.action, nn.ModuleDict(agent.modules), frames
        self.example, self.free_axes, self.sources, reader = {}, {}, {}, ObservationReader(spaces)
        self.cameras = [key for key in agent.spec.cameras if reader.is_camera(key)]
        for key, value in random_observation(agent.spec, TRACED_BATCH).items():
            parts = state_parts(agent.spec, key)
            self.sources[key] = names = [observation_name(each) for each in parts or [key]]
            if key in self.cameras:
                size = frames.sizes.get(key, value.shape[1:3])
                value = torch.randint(256, (TRACED_BATCH, *size, value.shape[3]), dtype=torch.uint8)
                value = value.movedim(3, 1).contiguous() if frames.channels_first else value
                value = value / 255 if frames.floats else value
                axes = {1 + frames.channels_first: "height", 2 + frames.channels_first: "width"}
                self.free_axes[names[0]] = {
                    n: f"{each}_{len(self.example)}" for n, each in axes.items() if key in frames.sizes
                }
            values = [each.contiguous() for each in value.split(list(parts.values()), 1)] if parts else [value]
            self.example |= zip(names, values, strict=True)
        compact = agent.encoder_info.compact_shape
        if compact or (agent.policy.reads_latents and not agent.encoder_info.traceable):
            self.example = {"latent": torch.rand(TRACED_BATCH, *(compact or agent.autoencoder.latent_shape)).round()}
        self.observed = list(self.example)
        self.packed = {}  # the shape of each tensor that is flattened into `state`
        if agent.world_model is not None and agent.world_model.info.starts_at_zero:
            self.packed = {name: value.shape[1:] for name, value in agent.initial_state(1).items() if value.numel()}
        self.example |= (state := self.initial_state(agent, TRACED_BATCH))
        self.model_keys = list(state)[1:]
        actions = (".".join(map(str, ("action", *path))) for path in action_parts(self.codec))
        self.outputs = (*actions, *self.outputs[1:], *(f"next_{name}" for name in self.model_keys))

    def initial_state(self, agent: Agent, batch: int) -> dict[str, Tensor]:
        """Return the inputs that carry state, as they are at an episode's start."""
        state = {name: value.contiguous() for name, value in agent.initial_state(batch).items()}
        if self.packed:
            return {"state": torch.cat([state[name].flatten(1) for name in self.packed], 1)}
        return {"state": state.pop("policy")} | state

    def _field(self, key: str, inputs: dict[str, Tensor]) -> Tensor:
        first, *others = (inputs[name] for name in self.sources[key])
        if key not in self.cameras:
            return torch.cat([first, *others], 1) if others else first
        frames = (first * 255).round().clamp(0, 255).to(torch.uint8) if self.frames.floats else first
        frames = frames.movedim(1, 3) if self.frames.channels_first else frames
        return resized(frames, *self.agent.spec.observations[key].shape[:2]) if key in self.frames.sizes else frames

    def compute(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        agent, policy, codec = self.agent, self.agent.policy, self.codec
        if "latent" in inputs:
            observation = {LATENT: inputs["latent"]}
        else:
            observation = agent.spec.reordered({key: self._field(key, inputs) for key in self.sources})
        state = inputs["state"]
        if self.packed:
            parts = zip(
                self.packed.items(), state.split([shape.numel() for shape in self.packed.values()], 1), strict=True
            )
            inputs = {name: part.reshape(-1, *shape) for (name, shape), part in parts}
            state = inputs.get("policy", state)
        features, model_state = agent.observe(observation, inputs)
        hidden, state = policy(features, state)
        action = masked(policy.distribution(hidden), agent.spec.allowed(observation)).mode
        carried = agent.next_state({"policy": state}, model_state, action)
        if self.packed:
            state = torch.cat([carried[name].flatten(1) for name in self.packed], 1)
        actions = _in_units(action, codec)
        if order := agent.spec.spaces.get("action_order"):
            actions = [actions[0][:, np.argsort(order).tolist()]]
        return *actions, policy.value(hidden), state, *map(carried.__getitem__, self.model_keys)


def _in_units(action: Tensor, codec: Codec) -> list[Tensor]:
    """Convert an action to the environment's units, with one tensor for each part of a Dict or a Tuple."""
    if isinstance(codec, CompositeActionCodec):
        return [each for path, values in codec.split(action).items() for each in _in_units(values, codec.parts[path])]
    if isinstance(codec, BoxActionCodec):
        action = codec.in_units(action)
    else:
        action = action + torch.tensor(codec.low.ravel().astype(np.int64))
    return [action.reshape(-1, *codec.shape)]


class ModelStep(Exportable):
    """`WorldModel.imagine`. The inputs are the state's tensors, or with `info.from_window` only latents and actions."""

    file = "world_model.onnx"
    outputs: tuple[str, ...] = ("latent", "reward", "termination")

    def __init__(self, simulator: Simulator) -> None:
        super().__init__()
        agent, action = simulator.agent, simulator.ctx.spec.action
        self.model, self.dynamics = simulator.model, agent.modules["world_model"]
        state = simulator.example_states(TRACED_BATCH)
        shape = self.model.info.noise_shape
        noise = {"noise": torch.randn(TRACED_BATCH, *shape)} if shape else {}
        self.scene, self.free_axes, self.empty = list(agent.scene), {}, {}  # Tensors without entries cannot be inputs.
        if self.model.info.from_window is None:
            self.outputs += tuple(f"next_{MODEL}{name}" for name in state)
            inputs = {MODEL + name: value for name, value in state.items()}
            inputs |= {"action": action.features(action.random(TRACED_BATCH))} | noise
        else:
            frames, mask = self.model.history(state)
            taken = action.features(action.random(mask.numel())).unflatten(0, mask.shape)
            inputs = {"latents": frames[LATENT] + 0.1 * torch.randn_like(frames[LATENT]), "actions": taken} | noise
            if agent.scene:
                inputs["mask"] = torch.ones_like(mask)
                inputs |= {name: value.repeat_interleave(TRACED_BATCH, 0) for name, value in agent.scene.items()}
            self.empty = {name: value for name, value in inputs.items() if not value.numel()}
        self.example = {name: value.contiguous() for name, value in inputs.items() if name not in self.empty}

    def compute(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        from_window, noise = self.model.info.from_window, inputs.get("noise")
        if from_window is None:
            state = {name.removeprefix(MODEL): value for name, value in inputs.items() if name.startswith(MODEL)}
            prediction, next_state = self.model.imagine(state, inputs["action"], noise=noise)
            return *prediction[:3], *(next_state[name] for name in state)
        latents = inputs["latents"]
        inputs |= {name: value.new_zeros(latents.shape[0], *value.shape[1:]) for name, value in self.empty.items()}
        actions = inputs["actions"]
        mask = inputs.get("mask", torch.ones_like(latents[:, :, 0, 0], dtype=torch.bool))
        window = Batch.context(latents, actions[:, :-1], mask, {name: inputs[name] for name in self.scene})
        return self.model.imagine(from_window(window), actions[:, -1], noise=noise)[0][:3]


@torch.no_grad()
def write_graph(step: Exportable, folder: Path) -> Graph | None:
    """Export with a dynamic batch size, and compare with ONNX Runtime. A model that cannot be converted gives None."""
    names, values = list(step.example), tuple(step.example.values())
    shapes = (tuple({0: "batch"} | step.free_axes.get(name, {}) for name in names),)
    inputs = {name: torch.cat([value, value[:1]]) for name, value in step.example.items()}  # another batch size
    try:
        outputs = dict(zip(step.outputs, step.eval()(*inputs.values()), strict=True))  # Frozen networks load now.
        with _quiet():
            program: Any = torch.onnx.export(
                step, values, input_names=names, output_names=step.outputs, dynamic_shapes=shapes, verbose=False
            )
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        program.save(folder / step.file)
        difference = None
        if importlib.util.find_spec("onnxruntime") and (isinstance(step, PolicyStep) or "noise" in names):
            runtime = importlib.import_module("onnxruntime")
            session = runtime.InferenceSession(str(folder / step.file), providers=["CPUExecutionProvider"])
            found = session.run(None, {name: value.numpy() for name, value in inputs.items()})
            pairs = zip(found, outputs.values(), strict=True)
            difference = max(float(np.abs(a - b.double().numpy()).max(initial=0)) for a, b in pairs)
    except OSError:
        raise
    except Exception as error:  # A user's own model may use anything, and the exporter's errors share no base class.
        reason = (str(error.__cause__ or error).strip().splitlines() or [""])[0][:200]
        logger.warning("%s is left out, since the model cannot be written as ONNX: %s", step.file, reason)
        (folder / step.file).unlink(missing_ok=True)
        return None
    if not (difference or 0) <= TOLERANCE:
        logger.warning("On random input, %s differs from torch by %.2g.", step.file, difference)
    return Graph(step.file, inputs, outputs, difference)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's messages about optional packages and its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
