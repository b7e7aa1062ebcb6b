"""The messages between the page and a session, and the encoding of images in them."""

import base64
import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, ValidationError, validate_call

from dreamloom.core.errors import UserError
from dreamloom.report.pictures import as_rgb

MAX_PNG_PIXELS = 160 * 160  # JPEG is much faster for larger images

Reply = dict[str, Any]


class Message(BaseModel, extra="allow"):
    type: str


class Session:
    """One player's state. All its methods run on the one thread that uses the models.

    A message `{"type": NAME, ...}` calls the method `on_NAME`, whose annotations validate the other values.
    """

    def greet(self) -> list[Reply]:
        """Return the messages for a page that connects or reconnects."""
        raise NotImplementedError

    def answer(self, text: str) -> Reply | None:
        try:
            message = Message.model_validate_json(text)
            handler = getattr(type(self), f"on_{message.type}", None)
            if handler is None:
                raise UserError(f"There is no message of the type {message.type!r:.40}.")
            return _validated(handler)(self, **(message.model_extra or {}))
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"Bad {first['loc'][0] if first['loc'] else 'message'!r:.40}: {first['msg']}.") from None

    def close(self) -> None:
        """Release the session's environment, if it has one."""


@functools.cache
def _validated(handler: Callable[..., Any]) -> Callable[..., Any]:
    return validate_call(config={"strict": True})(handler)


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Check a limit that depends on the run, and so cannot be an annotation."""
    if not low <= value <= high:
        raise UserError(f"'{name}' must be from {low:g} to {high:g}.")


def image_url(frame: np.ndarray) -> str:
    content, kind = io.BytesIO(), "png" if frame.shape[0] * frame.shape[1] <= MAX_PNG_PIXELS else "jpeg"
    Image.fromarray(np.ascontiguousarray(as_rgb(frame))).save(content, kind, compress_level=1, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def image_at(url: str) -> Image.Image:
    """Decode the result of `image_url`."""
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
