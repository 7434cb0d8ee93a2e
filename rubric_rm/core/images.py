"""An image in any spelling to the one that the rest of the package uses: a checked `data:` URI.

Pillow is imported on first use, so that text costs nothing.
"""

from __future__ import annotations

import base64
import binascii
import io
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rubric_rm.core.parts import BadMessage

# A picture is scaled down to this. It holds 1920 x 1080, which is about 2,700 tokens for Qwen2.5-VL.
DEFAULT_MAX_PIXELS = 2**21
MOST_IMAGES = 16
# Past these it is refused from its header, before any of it is decoded.
_LARGEST_PIXELS, _LARGEST_BYTES = 64_000_000, 32 << 20
_NARROWEST = 200  # the Qwen-VL processors raise beyond this ratio of the sides
_KINDS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_LONGEST_PATH = 4096
_ORIENTATION = 0x0112


class BadImage(BadMessage):
    """An image that cannot be shown to a judge."""


def read_images(
    values: Sequence[Any], folders: Sequence[Path] = (), max_pixels: int = DEFAULT_MAX_PIXELS
) -> tuple[str, ...]:
    """Each is bytes, base64, a data URI, a PIL image, a `datasets` image cell, or a path.

    A path is looked for under each of `folders`. Without any, no file is read. A URL is never fetched.
    """
    if len(values) > MOST_IMAGES:
        raise BadImage("too_many_images", f"There are {len(values)} images, over the limit of {MOST_IMAGES}.")
    return tuple(_checked(_content(value, folders), max_pixels) for value in values)


def open_image(uri: str) -> Any:
    """The PIL image of a URI from `read_images`."""
    from PIL import Image

    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])), formats=_KINDS)


def _content(value: Any, folders: Sequence[Path]) -> bytes:
    if isinstance(value, dict):
        inner = next(filter(None, map(value.get, ("bytes", "data", "url", "path"))), None)
        return _content(inner, folders)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if hasattr(value, "getbands"):
        value.convert("RGBA").save(encoded := io.BytesIO(), "PNG")
        return encoded.getvalue()
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise BadImage("missing_image", f"The image is {value!r:.60}. Give a path, bytes or base64.")
    text = os.fspath(value).strip()
    if text.lower().startswith(("http://", "https://")):
        raise BadImage("missing_image", "The image is a URL, which is never fetched. Give its bytes or base64.")
    if len(text) > _LARGEST_BYTES * 4 // 3 + 100:
        raise _too_heavy()
    if text.startswith("data:"):
        return _decoded(text.partition(",")[2]) or b""
    if len(text) <= _LONGEST_PATH and (path := _find(text.removeprefix("file://"), folders)):
        try:
            with path.open("rb") as file:
                return file.read(_LARGEST_BYTES + 1)
        except OSError as error:
            raise BadImage("missing_image", f"The image {path} cannot be read: {error.strerror}.") from None
    # The shortest image file takes 35 characters, and a short name without a dot can be base64 by chance.
    if len(text) >= 35 and (content := _decoded(text)):
        return content
    places = " or ".join(dict.fromkeys(map(str, folders)))
    remedy = f"is no file under {places}. Check the path" if folders else "is not inline. Give its bytes or base64"
    raise BadImage("missing_image", f"The image {text!r:.200} {remedy}.")


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    for folder in folders:
        for spelling in (name, name.replace("\\", "/")):
            if os.path.isfile(path := folder / os.path.expanduser(spelling)):  # noqa: PTH111, PTH113 (pathlib's raise)
                return path
    return None


def _decoded(text: str) -> bytes | None:
    compact = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(compact + "=" * (-len(compact) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        return None


def _checked(content: bytes, max_pixels: int) -> str:
    """Trainers and servers differ on rotation, transparency and odd formats, so none of these is passed on."""
    from PIL import Image, UnidentifiedImageError

    if len(content) > _LARGEST_BYTES:
        raise _too_heavy()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(content), formats=_KINDS)
            _check_size(*image.size)
            image.load()
            kind = "jpeg" if image.format in ("JPEG", "MPO") else "png"
            is_plain = image.format in ("JPEG", "PNG") and image.mode == "RGB"
            if not is_plain or image.width * image.height > max_pixels or image.getexif().get(_ORIENTATION, 1) != 1:
                _plain(image, max_pixels).save(encoded := io.BytesIO(), kind, quality=95)
                content = encoded.getvalue()
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise _too_wide("far too many") from None
    except Exception as error:  # each of Pillow's decoders raises errors of its own
        problem = "is no image" if isinstance(error, UnidentifiedImageError) else f"is damaged ({error})"
        raise BadImage("corrupt_image", f"The image file {problem}. Use {', '.join(_KINDS)}.") from None
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _check_size(width: int, height: int) -> None:
    if width * height > _LARGEST_PIXELS:
        raise _too_wide(f"{width:,} x {height:,}")
    if max(width, height) > _NARROWEST * min(width, height):
        raise BadImage("image_too_large", f"The image is {width} x {height}, over {_NARROWEST} to 1. Crop it.")


def _plain(image: Any, max_pixels: int) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = image.point(lambda level: level / 256)  # converting alone would clip it to white
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if (scale := math.sqrt(max_pixels / (image.width * image.height))) < 1:
        image = image.resize([max(int(side * scale), 1) for side in image.size], Image.Resampling.LANCZOS)
    return image


def _too_heavy() -> BadImage:
    return BadImage("image_too_large", f"The image file is over {_LARGEST_BYTES >> 20} MiB. Scale it down.")


def _too_wide(size: str) -> BadImage:
    return BadImage("image_too_large", f"The image has {size} pixels, over {_LARGEST_PIXELS:,}. Scale it down.")
