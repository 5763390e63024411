"""Made-up pictures, as files and as URLs."""

import base64
import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Smooth colours with some noise, so that no flip, shift or other filter gives the same."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (5, 7, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth ^ random.integers(0, 16, smooth.shape, dtype=np.uint8))


def file_of(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(image):
    """A part of an OpenAI chat message, for a URL, a file or an image."""
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}
