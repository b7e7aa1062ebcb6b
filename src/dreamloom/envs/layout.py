"""Walking nested Gymnasium spaces, and describing them in JSON so that a run needs no environment to have them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from dreamloom.core.errors import UserError

Path = tuple[str | int, ...]


def key_of(path: Path) -> str:
    return ".".join(map(str, path)) or "observation"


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


def assemble(space: spaces.Space, leaf: Callable[[Path, spaces.Space], Any], path: Path = ()) -> Any:
    """The dicts and tuples of `space`, with what `leaf` gives at their ends."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, leaf, (*path, key)) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, leaf, (*path, index)) for index, child in enumerate(space))
    return leaf(path, space)


def describe(space: spaces.Space) -> dict[str, Any]:
    """A space that has no description, such as a Graph, becomes a Discrete(1)."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe(child)] for key, child in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(child) for child in space]}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": str(space.dtype),
        }
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Text):
        return {
            "type": "Text",
            "max_length": space.max_length,
            "min_length": space.min_length,
            "charset": space.characters,
        }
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
        low, high = (
            np.broadcast_to(np.array(arguments[name], dtype), arguments["shape"]).copy() for name in ("low", "high")
        )
        return spaces.Box(low, high, dtype=dtype.type)
    plain = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
    return {cls.__name__: cls for cls in plain}[kind](**arguments)


def _bound(values: np.ndarray) -> Any:
    """One value where all are equal. Floats are written as text, since JSON has no infinity."""
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    return (values.astype(str) if np.issubdtype(values.dtype, np.floating) else values).tolist()
