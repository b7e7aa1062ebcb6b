"""What each part of an observation is read as: from its space, from `env.read_as`, or as a stored run read it."""

import itertools

from gymnasium import spaces

from dreamloom.core.errors import UserError, suggest
from dreamloom.core.spec import Field
from dreamloom.envs.codecs import CHOICES, Codec, VectorCodec, codec_for, observation_codecs


def chosen_codec(name: str, space: spaces.Space, choice: object) -> Codec:
    """Return the codec that `env.read_as` asks for."""
    if not isinstance(choice, str) or choice not in CHOICES:
        advice = suggest(str(choice), CHOICES)
        raise UserError(f"env.read_as.{name} must be one of {', '.join(CHOICES)}, but is {choice!r}.{advice}")
    if codec := codec_for(space, choice):
        return codec
    possible = [each for each in CHOICES if codec_for(space, each)]
    advice = f"can be read as {' or '.join(possible)}" if possible else "cannot be read at all"
    raise UserError(f"env.read_as.{name}={choice} needs {CHOICES[choice]}. This {type(space).__name__} {advice}.")


def mask_codec(space: spaces.Space) -> Codec:
    """Return a codec whose field holds the mask's own zeros and ones."""
    codec = next(observation_codecs(space))
    if not codec.field.classes or codec.low.any():
        codec = VectorCodec(space)
    codec.mark("mask")
    return codec


def stored_codec(space: spaces.Space, stored: Field) -> Codec | None:
    """Return the codec that gives a stored field, with the hints that it was stored with."""
    chosen = filter(None, (codec_for(space, choice) for choice in CHOICES))
    for codec in itertools.chain(observation_codecs(space), chosen):
        # Codes may be transposed, so they are not the same as a vector of their size.
        if codec.field == stored and (codec.field.role == "codes") == (stored.role == "codes"):
            codec.mark(stored.role, stored.axes)
            return codec
    return None


def is_depth(name: str, codec: Codec) -> bool:
    """Whether an image has one channel, and either the name or the bounds of distances and not of brightness."""
    if codec.field.kind != "image" or codec.field.shape[2] != 1:
        return False
    distances = codec.field.fractional and codec.low.min() >= 0 and codec.high.max() > 1 and codec.high.max() != 255
    return bool(distances) or "depth" in name.lower()


def describe_reading(field: Field) -> str:
    axes = "×".join(map(str, field.axes))
    return {
        "codes": f"a {axes} grid of category codes",
        "window": f"a window of {axes} steps and features",
        "frame": "one frame of a stack",
        "depth": "a depth image",
        "mask": "the action mask",
    }.get(field.role) or {"image": "an image", "vector": "a vector", "discrete": "discrete values"}[field.kind]
