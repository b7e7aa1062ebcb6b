"""Validating the page's messages, and encoding images for it."""

import base64
import io
import json
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dreamloom.core.errors import UserError
from dreamloom.report.pictures import as_rgb

MAX_MESSAGE_BYTES = 16_384
MAX_PNG_PIXELS = 160 * 160  # JPEG is much faster for larger images

Reply = dict[str, Any]


class Message:
    """A JSON object whose getters raise `UserError` for a wrong type or range."""

    def __init__(self, text: str | None) -> None:
        try:
            self.values = json.loads(text or "")
        except (ValueError, RecursionError):
            self.values = None
        if not isinstance(self.values, dict) or not isinstance(self.values.get("type"), str):
            raise UserError("A message must be a JSON object with a 'type'.")
        self.type: str = self.values["type"]

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def flag(self, name: str) -> bool:
        value = self.values.get(name)
        if value is not None and not isinstance(value, bool):
            raise UserError(f"'{name}' must be true or false.")
        return bool(value)

    def integer(self, name: str, low: int, high: int) -> int:
        return int(_checked(name, self.values.get(name), low, high, integer=True))

    def number(self, name: str, low: float, high: float) -> float:
        return _checked(name, self.values.get(name), low, high, integer=False)

    def numbers(self, name: str, ranges: list[tuple[float, float]], integer: bool) -> list[float]:
        values = self.values.get(name)
        if not isinstance(values, list) or len(values) != len(ranges):
            raise UserError(f"'{name}' must be a list of {len(ranges)} number(s).")
        return [_checked(name, value, *ends, integer) for value, ends in zip(values, ranges, strict=True)]

    def text(self, name: str) -> str | None:
        value = self.values.get(name)
        if value is not None and not (isinstance(value, str) and value.encode(errors="ignore").decode() == value):
            raise UserError(f"'{name}' must be text.")
        return value


class Session(Protocol):
    """One player's state. All its methods run on the one thread that uses the models."""

    def greet(self) -> list[Reply]:
        """Return the messages for a page that connects or reconnects."""

    def answer(self, message: Message) -> Reply: ...

    def close(self) -> None: ...


def image_url(frame: np.ndarray) -> str:
    content, kind = io.BytesIO(), "png" if frame.shape[0] * frame.shape[1] <= MAX_PNG_PIXELS else "jpeg"
    Image.fromarray(np.ascontiguousarray(as_rgb(frame))).save(content, kind, compress_level=1, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def image_at(url: str) -> Image.Image:
    """Decode the result of `image_url`."""
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def _checked(name: str, value: Any, low: float, high: float, integer: bool) -> float:
    if type(value) not in ((int,) if integer else (int, float)) or not low <= value <= high:
        raise UserError(f"'{name}' must be a {'whole ' * integer}number from {low:g} to {high:g}.")
    return value
