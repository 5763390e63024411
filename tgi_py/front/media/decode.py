"""Decodes an untrusted image file to upright 8-bit RGB, within limits. It blocks."""

import io
import re
from itertools import islice

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ImageFile import ImageFile

from tgi_py.errors import RequestError
from tgi_py.front.media.source import BadImage
from tgi_py.system.offload import checkpoint

# Processors scale the short side up, so a thinner image could grow to gigabytes.
MAX_ASPECT_RATIO = 200
# Each scan of a progressive JPEG is a pass over all pixels, and can be a dozen bytes long.
# Encoders write about ten.
MAX_JPEG_SCANS = 100
# Pillow walks a file's chunks and markers in Python, with a few reads for each.
_MAX_READS = 200_000

# The decoders are called by name. `Image.open` would obey process-wide settings, which a program
# that uses the library may have changed. A phone's MPO file is a JPEG with more JPEGs after it.
_DECODERS: dict[bytes, type[ImageFile]] = {
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"\x89PNG\r\n\x1a\n": PngImagePlugin.PngImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
}
_REFUSED_FORMATS = {
    rb"....ftypavi[fs]": "an AVIF image",
    rb"....ftyp(he[iv][cxms]|m[is]f1)": "a HEIC image, as iPhones store them",
    rb"....ftyp": "a video",
    rb"II\*\0|MM\0\*": "a TIFF image",
    rb"BM": "a BMP image",
    rb"%PDF": "a PDF document",
    rb"\s*<(\?xml|svg)": "an SVG or XML document",
    rb"(?i)\s*<(!doctype|html)": "a web page",
}
_JPEG_SCAN_HEADER = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e]")
_UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """The image, or an animation's first frame. Raises `BadImage`."""
    decoder = _decoder_of(data)
    if decoder is JpegImagePlugin.JpegImageFile and any(
        islice(_JPEG_SCAN_HEADER.finditer(data), MAX_JPEG_SCANS, None)
    ):
        raise BadImage(f"is a JPEG with more than {MAX_JPEG_SCANS} scans")
    try:
        return to_upright_rgb(decoder(_WatchedFile(data)), max_pixels)
    except (BadImage, RequestError):
        raise
    except Image.DecompressionBombError:
        raise BadImage("has too many pixels") from None
    except Exception as error:  # Pillow's parsers raise a dozen types
        raise BadImage(f"is a damaged {decoder.format} file ({str(error)[:100]})") from None


def to_upright_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """Checks the size that the header gives, and only then decodes. Raises `BadImage`."""
    width, height = image.size
    if width * height > max_pixels:
        raise BadImage(
            f"must have at most {max_pixels} pixels (--max-image-pixels). Given: {width}x{height}"
        )
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(
            f"may be at most {MAX_ASPECT_RATIO} times as long as it is wide. "
            f"Given: {width}x{height}"
        )
    image.load()
    transpose, rgb = _UPRIGHT_BY_ORIENTATION.get(_orientation(image)), _to_rgb(image)
    return rgb if transpose is None else rgb.transpose(transpose)


class _WatchedFile(io.BytesIO):
    """A file through whose reads a running decoder can be stopped."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        checkpoint()
        self._num_reads += 1
        if self._num_reads > _MAX_READS:
            raise BadImage("is cut into too many pieces to be an image")
        return super().read(size)


def _decoder_of(data: bytes) -> type[ImageFile]:
    head = data[:64]
    for signature, decoder in _DECODERS.items():
        if re.match(signature, head, re.DOTALL):
            return decoder
    for signature, name in _REFUSED_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise BadImage(f"is {name}: convert it to JPEG, PNG, WebP or GIF")
    raise BadImage("is not a JPEG, PNG, WebP or GIF image" if data else "is empty")


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose metadata is damaged, too
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    """As in transformers, what is transparent becomes white."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        samples = np.asarray(image)
        grey = (samples.clip(0, 0xFFFF) >> 8).astype(np.uint8)
        if isinstance(transparent := image.info.get("transparency"), int):
            grey[samples == transparent] = 0xFF
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
