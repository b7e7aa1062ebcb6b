"""Gymnasium spaces: traversing them, naming their entries, and serialising them for runs without an environment."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from dreamloom.core.errors import UserError

if TYPE_CHECKING:  # Worker processes import this, so it avoids torch.
    from dreamloom.core.spec import Spec

Path = tuple[str | int, ...]
# The entries' names, by the id without its version, in the order that each environment's documentation gives.
OBSERVATIONS = {
    "Acrobot": ("cos θ₁", "sin θ₁", "cos θ₂", "sin θ₂", "angular velocity 1", "angular velocity 2"),
    "CartPole": ("cart position", "cart velocity", "pole angle", "pole angular velocity"),
    "LunarLander": ("x", "y", "x velocity", "y velocity", "angle", "angular velocity", "leg 1 down", "leg 2 down"),
    "MountainCar": ("position", "velocity"),
    "MountainCarContinuous": ("position", "velocity"),
    "Pendulum": ("cos θ", "sin θ", "angular velocity"),
    "dreamloom/Recall": ("cue", "time", "question"),
}
ACTIONS = {
    "Acrobot": ("torque −1", "no torque", "torque +1"),
    "CartPole": ("push left", "push right"),
    "FrozenLake": ("left", "down", "right", "up"),
    "LunarLander": ("nothing", "left engine", "main engine", "right engine"),
    "MountainCar": ("accelerate left", "coast", "accelerate right"),
    "MountainCarContinuous": ("force",),
    "Pendulum": ("torque",),
    "dreamloom/Recall": ("answer −1", "answer +1"),
}


def key_of(path: Path, frame: tuple[int, ...] = ()) -> str:
    """The field name of a leaf, or of one frame of a stacked leaf."""
    return ".".join([".".join(map(str, path)) or "observation", *map(str, frame)])


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(child, (*path, key))
    else:
        yield path, space


def pick(observation: Any, path: Path) -> Any:
    try:
        for part in path:
            observation = observation[part]
    except (KeyError, IndexError, TypeError):
        raise UserError(f"The observation lacks '{key_of(path)}', which its observation_space declares.") from None
    return observation


def as_array(value: Any) -> np.ndarray:
    """Also takes a tensor on any device, with or without a gradient."""
    if hasattr(value, "detach"):
        return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy(force=True)
    return np.asarray(value)


def checked_part(observation: Any, path: Path, space: spaces.Space, batched: bool = False) -> Any:
    """Return a leaf of an observation in its space's shape and dtype. Raises `UserError` if that would alter it."""
    if space.shape is None:
        return pick(observation, path)
    given = np.asarray(pick(observation, path))
    shape, advice = given.shape[batched:], "Correct the environment's observation_space."
    if shape != space.shape and not math.prod(shape) == 1 == math.prod(space.shape):
        raise UserError(
            f"Observation '{key_of(path)}' has shape {shape}, but its space declares {space.shape}. {advice}"
        )
    with np.errstate(invalid="ignore", over="ignore"):
        cast = given.astype(space.dtype, copy=not batched) if given.dtype.kind in "biuf" else None
    if cast is None or (cast.dtype.kind != "f" and cast.dtype != given.dtype and (cast != given).any()):
        raise UserError(
            f"Observation '{key_of(path)}' holds {given.dtype} values that its declared type, {space.dtype}, cannot. "
            + advice
        )
    return cast.reshape(given.shape[:batched] + space.shape)


def assemble(space: spaces.Space, leaf: Callable[[Path, spaces.Space], Any], path: Path = ()) -> Any:
    """Build the nested dicts and tuples of `space`, with `leaf(path, subspace)` at each leaf."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, leaf, (*path, key)) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, leaf, (*path, index)) for index, child in enumerate(space))
    return leaf(path, space)


def stack(space: spaces.Space, values: Collection[Any]) -> Any:
    """Convert members of `space` to one batch, nested as a vector environment's is."""

    def leaf(path: Path, part: spaces.Space) -> Any:
        picked = [pick(each, path) for each in values]
        return picked if part.shape is None else np.array(picked)

    return assemble(space, leaf)


def permuted(space: Any, order: Any) -> spaces.Space:
    """Return a flat space with its entries in `order`."""
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low[..., order], space.high[..., order], dtype=space.low.dtype.type)
    return space[order] if isinstance(space, spaces.MultiDiscrete) else space


def exact_bounds(space: Any) -> tuple[Any, Any]:
    """Return the lowest and the highest value of each entry of an array-valued space."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, int), np.ones(space.shape, int)
    classes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (classes - 1)


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = exact_bounds(space)
    return np.asarray(low, np.float64), np.asarray(high, np.float64)


def describe(space: spaces.Space) -> dict[str, Any]:
    """Serialise a space to JSON values. An unsupported space, such as a Graph, becomes Discrete(1)."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe(child)] for key, child in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(child) for child in space]}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.MultiDiscrete):
        ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **ranges, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    discrete = space if isinstance(space, spaces.Discrete) else spaces.Discrete(1)
    return {"type": "Discrete", "n": int(discrete.n), "start": int(discrete.start), "dtype": str(discrete.dtype)}


def rebuild(description: dict[str, Any]) -> spaces.Space:
    arguments = dict(description)
    kind = arguments.pop("type")
    if kind == "Dict":
        return spaces.Dict([(key, rebuild(child)) for key, child in arguments["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple([rebuild(child) for child in arguments["spaces"]])
    if kind == "Box":
        dtype = np.dtype(arguments["dtype"])
        low, high = (np.full(arguments["shape"], np.array(arguments[name], dtype)) for name in ("low", "high"))
        return spaces.Box(low, high, dtype=dtype.type)
    plain = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
    return {cls.__name__: cls for cls in plain}[kind](**arguments)


def entry_names(spec: "Spec", env_id: str) -> dict[str, list[str]]:
    """Return a name for each entry of each field that is not an image: a known one, or else its key and index."""
    known = OBSERVATIONS.get(_family(env_id), ())
    names = {}
    for key, field in spec.observations.items():
        size = field.shape[0]
        if key == "observation" and field.shape == (len(known),):
            names[key] = list(known)
        elif field.kind != "image":
            names[key] = spec.entry_names(key) or ([key] if size == 1 else [f"{key}[{n}]" for n in range(size)])
    return names


def action_names(env_id: str, count: int) -> list[str] | None:
    """Return the names of a known environment's discrete actions, or of the entries of its continuous action."""
    known = ACTIONS.get(_family(env_id), ())
    return list(known) if len(known) == count else None


def _family(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def _bound(values: np.ndarray) -> Any:
    """Serialise a bound, as a scalar if all entries are equal. Floats become text, since JSON has no infinity."""
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    return (values.astype(str) if np.issubdtype(values.dtype, np.floating) else values).tolist()
