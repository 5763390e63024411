"""An image as a request gives it."""

import binascii
from urllib.parse import unquote_to_bytes

from msgspec import Struct
from PIL.Image import Image

from tgi_py.errors import InvalidRequest

ImageContent = str | bytes | Image  # a URL, a file's bytes, or an object of the library's caller

_MAX_DATA_URL_HEADER = 256
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_ ", b"+/+")


class BadImage(Exception):
    """Why an image cannot be used. The text continues a sentence that begins with its field."""


class ImageSource(Struct, frozen=True):
    """One image of a request, not yet read."""

    content: ImageContent
    field: str  # where the request has it, for errors
    number: int = 0  # which image of that field it is, from 1, if the field can hold several
    substitute: str = ""  # what a model that cannot see reads; with none, the request is refused

    def refusal(self, problem: object) -> InvalidRequest:
        subject = f"Image {self.number} of `{self.field}`" if self.number else f"`{self.field}`"
        return InvalidRequest(f"{subject} {problem}", field=self.field)


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def is_web_url(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def too_many_bytes(max_bytes: int) -> BadImage:
    return BadImage(f"must have at most {max_bytes} bytes (--max-image-bytes)")


def read_data_url(url: str, max_bytes: int) -> bytes:
    """The bytes in a `data:` URL. Its media type is ignored: clients call every image a JPEG."""
    comma = url.find(",", 0, _MAX_DATA_URL_HEADER)
    if comma < 0 or not url[:comma].lower().endswith(";base64"):
        raise BadImage("must have the form data:image/png;base64,DATA")
    if len(url) - comma > 2 * max_bytes:  # too long even with line breaks and escapes
        raise too_many_bytes(max_bytes)
    text = url[comma + 1 :].strip().encode(errors="replace")
    if b"%" in text:
        text = unquote_to_bytes(text)
    text = text.translate(_TO_STANDARD_BASE64, b"\r\n").rstrip(b"=")
    if len(text) * 3 // 4 > max_bytes:
        raise too_many_bytes(max_bytes)
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise BadImage("does not hold valid base64") from None
