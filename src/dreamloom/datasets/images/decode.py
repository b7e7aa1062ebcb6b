"""Decoding image and caption files as a viewer would show them."""

import contextlib
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

from dreamloom.core.errors import import_extra
from dreamloom.datasets.files import LFS_ADVICE, is_lfs_pointer

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# Pillow would otherwise try every registered format, and some of those run external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION, _SAMPLE_FORMAT = 258, 262, 274, 339  # TIFF tags
LFS_REASON = f"it is a Git LFS pointer. {LFS_ADVICE}"

warnings.filterwarnings("ignore", "Corrupt EXIF data|Possibly corrupt EXIF", module="PIL")


class CorruptError(Exception):
    """An image or a shard that cannot be read. The message is the reason."""


def reason_of(error: Exception) -> str:
    """Return why a file cannot be read, in one line and without the path that an `OSError` adds."""
    return (getattr(error, "strerror", None) or str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def decode_picture(content: bytes, size: Sequence[int] | None = None, longest: int | None = None) -> np.ndarray:
    """Return upright uint8 sRGB [H, W, 3], with transparency on white. `size` resizes it and crops the centre."""
    try:
        with _open(content) as opened:
            if longest and max(opened.size) > longest:
                raise CorruptError(f"it is {opened.width}×{opened.height}, and no side may pass {longest}")
            _check_compressed_data(content, opened)
            if size:
                opened.draft(None, (2 * max(size), 2 * max(size)))  # A JPEG decodes faster at a fraction of its size.
            picture = _as_rgb(ImageOps.exif_transpose(opened), getattr(opened, "tag_v2", {}))
    except Exception as error:  # Damaged files raise many kinds of error.
        raise CorruptError(reason_of(error)) from None
    return _fitted(picture, size)


def picture_from(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return uint8 [H, W, 3] of the given size, for grey, RGB or RGBA samples [H, W, C] of any numeric type."""
    levels = values if values.dtype == np.uint8 else _levels_of(values)
    return _fitted(_as_rgb(Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels), {}), size)


def _fitted(picture: Image.Image, size: Sequence[int] | None) -> np.ndarray:
    if size and picture.size != (size[1], size[0]):
        picture = ImageOps.fit(picture, (size[1], size[0]), Image.Resampling.BICUBIC)
    return np.asarray(picture)


def _open(content: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        if content.startswith(_TIFF_STARTS):
            return _open_wide_tiff(content)
        if content[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise CorruptError("it is a HEIC picture. Convert it to JPEG or PNG") from None
        reason = LFS_REASON if is_lfs_pointer(content) else "it is not a picture" if content else "it is empty"
        raise CorruptError(reason) from None


def _check_compressed_data(content: bytes, opened: Image.Image) -> None:
    """Refuse a file with a part missing or zeroed, which libjpeg and libwebp would fill with grey or noise."""
    if opened.format in ("JPEG", "MPO"):
        decoder = av.CodecContext.create("mjpeg", "r")
        decoder.options, decoder.thread_count = {"err_detect": "explode", "lowres": "3"}, 1
        try:
            decoder.decode(av.Packet(content))
        except av.FFmpegError as error:  # Other errors, or no size, mean a variant that only Pillow reads.
            if isinstance(error, av.InvalidDataError) and decoder.width:
                raise CorruptError("its JPEG data is cut or damaged") from None
    elif opened.format == "WEBP" and content[12:16] == b"VP8 ":
        # Flat areas are coded as zeros too, but in under 2 bytes for each block of 16 × 16 pixels.
        zeros = bytes(max(opened.width * opened.height // 128, 512))
        if zeros in content[20 : 20 + int.from_bytes(content[16:20], "little")]:
            raise CorruptError("a part of its WebP data is zeros")


def _open_wide_tiff(content: bytes) -> Image.Image:
    """Read the sample types that Pillow lacks, such as float RGB and float64."""
    with import_extra("tifffile", "images", "A TIFF of this kind").TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.size > 4 * (Image.MAX_IMAGE_PIXELS or page.size) or page.samplesperpixel > 4:
            raise CorruptError(f"its shape {page.shape} is too large for a picture")
        values = np.moveaxis(page.asarray(), page.axes.index("S"), -1) if "S" in page.axes else page.asarray()
        orientation = int(page.tags.valueof(_ORIENTATION, 1))
    if values.ndim == 3 and values.shape[2] in (2, 4):
        levels = np.dstack([_levels_of(values[..., :-1]), _levels_of(values[..., -1])])
    else:
        levels = _levels_of(values)
    picture = Image.fromarray(levels)
    picture.getexif()[_ORIENTATION] = orientation
    return picture


def _levels_of(values: np.ndarray) -> np.ndarray:
    """Return uint8 levels for samples whose type has no fixed white, such as floats.

    Values in [0, 1] and whole numbers in [0, 255] keep their brightness. Others are stretched from their minimum to
    their maximum, as scientific viewers do. NaN, which marks pixels without data, is black.
    """
    values = values.astype(np.float64)
    if not (finite := values[np.isfinite(values)]).size:
        raise CorruptError("it has no finite value")
    low, high = finite.min(), finite.max()
    if low >= -0.05 and high <= 1.05:  # Resampling overshoots a little.
        low, high = 0, 1
    elif low == high or (low >= 0 and high <= 255 and (finite == finite.round()).all()):
        low, high = 0, 255
    return np.nan_to_num((values - low) / (high - low) * 255).clip(0, 255).round().astype(np.uint8)


def _as_rgb(picture: Image.Image, tiff_tags: Mapping[int, Any]) -> Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":  # Pillow would clip these at 255.
        bits, signed = tiff_tags.get(_BITS_PER_SAMPLE, (16,))[0], tiff_tags.get(_SAMPLE_FORMAT, (1,))[0] == 2
        values = np.asarray(picture)
        if picture.mode == "F" or bits > 16 or signed:
            levels = _levels_of(values.view(np.uint32) if picture.mode == "I" and not signed else values)
        else:
            levels = (values.astype(np.float32) * (255 / (2**bits - 1))).clip(0, 255).round().astype(np.uint8)
        picture = Image.fromarray(255 - levels if tiff_tags.get(_PHOTOMETRIC) == 0 else levels)  # 0: zero is white
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(background, picture.convert("RGBA")).convert("RGB")
    if profile and picture.mode in ("RGB", "CMYK"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # Viewers also ignore a broken profile.
            embedded, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, embedded, srgb, outputMode="RGB") or picture
    return picture.convert("RGB")
