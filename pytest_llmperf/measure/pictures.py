"""Reading an image, and making a copy of it that no cache has seen."""

import base64
import hashlib
import io
import os
import random
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pytest_llmperf.machine.source import digest_of
from pytest_llmperf.machine.text_files import read_bytes, shown
from pytest_llmperf.records.errors import InputError, PromptError
from pytest_llmperf.records.limits import MAX_IMAGE_SIDE, MAX_IMAGES, MAX_PIXELS, whole_number

__tracebackhide__ = True

_SOURCES = ("image_url", "image", "url", "path", "base64")
# The middle gets four squares of random colours, each as large as a block of JPEG. They survive scaling and cropping.
_STAMP, _JPEG_QUALITY = 32, 90
_DETAIL_OF_A_MADE_UP_ONE = 8


@dataclass(frozen=True)
class Picture:
    declared: str
    """Its size, and a digest unless it is made up."""
    file: bytes = field(repr=False)
    media_type: str
    is_readable: bool = True
    """A server may read formats that Pillow cannot."""
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What stood beside its address, such as `detail`."""

    def pixels(self, seed: str) -> Any:
        """A PIL image that differs for each seed."""
        from PIL import Image, ImageOps

        if not self.is_readable:
            raise PromptError("An image in the messages is damaged, or in no format that Pillow reads. Check its data.")
        image = (ImageOps.exif_transpose(opened := Image.open(io.BytesIO(self.file))) or opened).convert("RGB")
        colours = Image.frombytes("RGB", (2, 2), random.Random(seed).randbytes(12))
        side = min(_STAMP, *image.size)
        corner = (image.width - side) // 2, (image.height - side) // 2
        image.paste(colours.resize((side, side), Image.Resampling.NEAREST), corner)
        return image

    def url(self, seed: str) -> str:
        """A data URL that differs for each seed. An image that Pillow cannot read gets extra bytes at its end."""
        file = _saved(self.pixels(seed), self.media_type) if self.is_readable else self.file + seed.encode()
        return f"data:{self.media_type};base64,{base64.b64encode(file).decode()}"


def read(given: Any, root: Path) -> list[Picture]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) and not _is_size(given)
    listed = list(islice(given, MAX_IMAGES + 1)) if is_list else [given]
    if not 0 < len(listed) <= MAX_IMAGES:
        raise InputError(f"images must list 1 to {MAX_IMAGES} sizes such as (1024, 768), paths or PIL images.")
    return [_made_up(*each) if _is_size(each) else _picture(each, root) for each in listed]


def of_part(part: Mapping[str, Any], root: Path) -> Picture:
    name = next((name for name in _SOURCES if part.get(name) is not None), "")
    given = part.get(name)
    settings = dict(given) if isinstance(given, Mapping) else {"url": given}
    source = settings.pop("url", None)
    if name == "base64":
        source = f"data:image/png;base64,{source}"
    if not (isinstance(source, str) and source.startswith("data:")):
        return replace(_picture(source, root), settings=settings)
    head, _, text = source.removeprefix("data:").partition(",")
    try:
        file = base64.b64decode(text)
    except ValueError:
        raise PromptError(
            "The data of an image in the messages is not valid base64. Check that the data is complete."
        ) from None
    with suppress(_UnreadableError):
        return replace(_of_file(file, "An image in the messages"), settings=settings)
    return Picture(_digest(file), file, head.partition(";")[0], False, settings)


def _is_size(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(each, int | float) for each in value)


def _picture(source: Any, root: Path) -> Picture:
    if hasattr(source, "getpixel"):
        _require_size(source.size, "An image")
        return Picture(_declared(source, source.tobytes()), _saved(source.convert("RGB"), "image/png"), "image/png")
    if not isinstance(source, str | os.PathLike):
        raise PromptError(
            f"An image is a size such as (1024, 768), a path or a PIL image, not {type(source).__name__}."
        )
    if str(source).startswith(("http://", "https://")):
        raise PromptError(
            "An image at a URL cannot be varied for each trial, so a cache could answer. Download the image, and give "
            "its path."
        )
    name = url2pathname(urlsplit(str(source)).path) if str(source).startswith("file://") else source
    path = root / Path(name).expanduser()
    return _of_file(read_bytes(path), shown(path))


class _UnreadableError(PromptError):
    pass


def _of_file(file: bytes, name: str) -> Picture:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(file)) as image:
            _require_size(image.size, name)
            image.load()
            is_jpeg = image.format in ("JPEG", "MPO")
            return Picture(_declared(image, file), file, "image/jpeg" if is_jpeg else "image/png")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name) from None
    except (OSError, SyntaxError, EOFError):
        raise _UnreadableError(
            f"{name} is damaged, or not an image that Pillow reads. Save it as PNG or JPEG."
        ) from None


def _made_up(width: object, height: object) -> Picture:
    """A smooth image, so that its file is about as large as a photograph's."""
    from PIL import Image

    size = (
        whole_number("An image's width", width, most=MAX_PIXELS),
        whole_number("An image's height", height, most=MAX_PIXELS),
    )
    _require_size(size, "An image")
    across, down = (-(-each // _DETAIL_OF_A_MADE_UP_ONE) for each in size)
    coarse = Image.frombytes("RGB", (across, down), hashlib.shake_128().digest(3 * across * down))
    return Picture("{}x{}".format(*size), _saved(coarse.resize(size), "image/jpeg"), "image/jpeg")


def _saved(image: Any, media_type: str) -> bytes:
    file = io.BytesIO()
    image.save(file, media_type.removeprefix("image/"), quality=_JPEG_QUALITY, compress_level=1)
    return file.getvalue()


def _require_size(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS or max(size) > MAX_IMAGE_SIDE:
        raise _too_large(name)


def _too_large(name: str) -> PromptError:
    return PromptError(
        f"{name} is past the limit of {MAX_PIXELS:,} pixels, or {MAX_IMAGE_SIDE:,} a side. Scale it down."
    )


def _declared(image: Any, content: bytes) -> str:
    return f"{image.width}x{image.height} {_digest(content)}"


def _digest(content: bytes) -> str:
    return f"sha256:{digest_of(content)}"
