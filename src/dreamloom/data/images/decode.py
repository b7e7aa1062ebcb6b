"""From the bytes of a file to the picture, or the text, that a viewer shows."""

import contextlib
import io
import json
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# Pillow would otherwise try every format that it knows, and some of those start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")

warnings.filterwarnings("ignore", "Corrupt EXIF data|Possibly corrupt EXIF", module="PIL")


class CorruptError(Exception):
    """A picture or a shard that cannot be read. The message is the reason."""


def decode_picture(content: bytes, size: Sequence[int] | None = None, longest: int | None = None) -> np.ndarray:
    """Upright uint8 sRGB [H, W, 3] on white. With a `size`, scaled to cover it and cropped at the centre."""
    Image.init()
    try:
        with Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN]) as opened:
            if longest and max(opened.size) > longest:
                raise CorruptError(f"it is {opened.width}×{opened.height}, and no side may pass {longest}")
            if size:
                opened.draft(None, (2 * max(size), 2 * max(size)))  # A JPEG decodes faster at a fraction of its size.
            picture = _as_rgb(ImageOps.exif_transpose(opened))
    except Image.UnidentifiedImageError:
        raise CorruptError("it is not a picture" if content else "it is empty") from None
    except Exception as error:  # Damaged files raise many kinds of error.
        raise CorruptError(str(error) or type(error).__name__) from None
    if size and picture.size != (size[1], size[0]):
        picture = ImageOps.fit(picture, (size[1], size[0]), Image.Resampling.BICUBIC)
    return np.asarray(picture)


def decode_text(content: bytes) -> str:
    """One line, from UTF-8 or UTF-16."""
    try:
        return " ".join(content.decode(json.detect_encoding(content)).split())
    except UnicodeDecodeError:
        raise CorruptError("its text is not UTF-8") from None


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":  # Pillow would clip these at 255.
        levels = np.nan_to_num(np.asarray(picture, np.float32)) * (255 if picture.mode == "F" else 255 / 65535)
        picture = Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert(
            "RGB"
        )
    if profile and picture.mode in ("RGB", "CMYK"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # Viewers too pass over a broken profile.
            theirs = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            picture = (
                ImageCms.profileToProfile(picture, theirs, ImageCms.createProfile("sRGB"), outputMode="RGB") or picture
            )
    return picture.convert("RGB")
