import asyncio
import base64
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps

from tests.support.images import file_of, picture
from tgi_py.front.media.decode import decode
from tgi_py.front.media.source import BadImage, read_data_url
from tgi_py.system.offload import offload

LIMIT = 1_000_000
PICTURE = picture(48, 32)
FORMATS = ["JPEG", "PNG", "WEBP", "GIF"]


def pixels(data):
    image = decode(data, LIMIT)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def error_of(actual, expected):
    assert actual.shape == np.shape(expected)
    return np.abs(actual - np.asarray(expected)).mean()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, *chunks, depth=8, colour_type=0):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("PNG", "L", {}),
        ("PNG", "1", {}),
        ("PNG", "P", {}),
        ("GIF", "P", {}),
        ("WEBP", "RGB", {"lossless": True}),
    ],
)
def test_lossless_files_give_their_pixels(format, mode, options):
    image = PICTURE.convert(mode)
    assert error_of(pixels(file_of(image, format, **options)), image.convert("RGB")) == 0


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpegs(mode, progressive):
    image = PICTURE.convert(mode)
    data = file_of(image, "JPEG", quality=100, subsampling=0, progressive=progressive)
    assert error_of(pixels(data), image.convert("RGB")) < 1


def test_16_bit_images_are_scaled_and_not_clipped():
    samples = np.array([[0, 0x0100, 0x8000, 0xFFFF]], np.uint16)
    grey = Image.fromarray(samples)
    assert pixels(file_of(grey))[0, :, 0].tolist() == [0, 1, 128, 255]
    assert pixels(file_of(grey, transparency=0x8000))[0, :, 0].tolist() == [0, 1, 255, 255]
    row = chunk(b"IDAT", zlib.compress(b"\0" + struct.pack(">3H", 0x1234, 0x8000, 0xFFFF)))
    assert pixels(png(1, 1, row, depth=16, colour_type=2)).tolist() == [[[0x12, 0x80, 0xFF]]]


def test_what_is_transparent_becomes_white():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8))
    for data in (file_of(rgba), file_of(rgba.convert("LA")), file_of(rgba, "WEBP", lossless=True)):
        assert pixels(data)[0, :, 0].tolist() == [255, 127, 9]
    indexed = Image.frombytes("P", (2, 1), b"\0\1")
    indexed.putpalette([0, 0, 0, 9, 9, 9])
    for format in ("PNG", "GIF"):
        assert pixels(file_of(indexed, format, transparency=0))[0, :, 0].tolist() == [255, 9]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(format, orientation):
    tagged = PICTURE.copy()
    tagged.getexif()[ExifTags.Base.Orientation] = orientation
    data = file_of(PICTURE, format, exif=tagged.getexif(), quality=100, subsampling=0, lossless=1)
    assert error_of(pixels(data), ImageOps.exif_transpose(tagged)) < 1


@pytest.mark.filterwarnings("ignore")
def test_damaged_exif_data_is_ignored():
    data = file_of(PICTURE, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense")
    assert error_of(pixels(data), pixels(file_of(PICTURE, "JPEG"))) == 0


@pytest.mark.parametrize("format", ["MPO", "GIF", "PNG", "WEBP"])
def test_of_several_pictures_the_first_is_taken(format):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert error_of(pixels(file_of(red, format, save_all=True, append_images=[blue])), red) < 2


def test_a_motion_photo_has_a_video_after_its_end():
    still = file_of(PICTURE, "JPEG")
    video = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(8_000_000)
    assert error_of(pixels(still + video), pixels(still)) == 0


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC image, .* convert it to JPEG"),
        (b"\0\0\0\x1cftypavif\0\0\0\0", "is an AVIF image"),
        (file_of(PICTURE, "TIFF"), "is a TIFF image"),
        (file_of(PICTURE, "BMP"), "is a BMP image"),
        (file_of(PICTURE, "EPS"), "is not a JPEG"),
        (file_of(PICTURE, "ICO"), "is not a JPEG"),
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "is an SVG"),
        (b"\n<!DOCTYPE html>", "is a web page"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_other_decoder_is_used(data, problem):
    with pytest.raises(BadImage, match=problem):
        decode(data, LIMIT)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_short_is_refused(format):
    data = file_of(picture(200, 200), format)
    with pytest.raises(BadImage, match=f"is a damaged {format} file"):
        decode(data[: len(data) // 2], LIMIT)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 220), st.integers(0, 255)))
def test_any_damage_gives_an_image_or_a_refusal(format, damage):
    data = bytearray(file_of(PICTURE, format))
    for offset, byte in damage.items():
        data[offset] = byte
    try:
        image = decode(bytes(data), LIMIT)
    except BadImage:
        return
    assert image.mode == "RGB" and 0 < image.width * image.height <= LIMIT


@pytest.mark.parametrize(
    ("size", "problem"),
    [
        ((1001, 1000), r"at most 1000000 pixels \(--max-image-pixels\). Given: 1001x1000"),
        ((2**31 - 1, 2**31 - 1), "at most 1000000 pixels"),
        ((1, 201), "200 times as long"),
    ],
)
def test_the_size_is_refused_from_the_header(size, problem, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(BadImage, match=problem):
        decode(png(*size, chunk(b"IDAT", b"")), LIMIT)


def test_files_that_are_small_but_slow_are_refused():
    data = file_of(PICTURE, "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadImage, match="more than 100 scans"):
        decode(data[:-2] + last_scan * 100 + data[-2:], LIMIT)
    with pytest.raises(BadImage, match="too many pieces"):
        decode(data[:20] + b"\0" * 1_000_000, LIMIT)


async def test_decoding_ends_when_the_caller_leaves():
    data, outcome = file_of(PICTURE), []
    started, left = threading.Event(), threading.Event()

    def work():
        started.set()
        left.wait()
        outcome.append(decode(data, LIMIT))

    with ThreadPoolExecutor(1) as lane:
        task = asyncio.create_task(offload(work, size=0, lane=lane))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])
        left.set()
    assert outcome == []
    work()
    assert len(outcome) == 1


def test_data_urls_as_clients_write_them():
    data = bytes(range(256))
    plain = base64.b64encode(data).decode()
    for text in (
        plain,
        plain.rstrip("="),
        base64.urlsafe_b64encode(data).decode(),
        base64.encodebytes(data).decode(),
        quote(plain, safe=""),
    ):
        assert read_data_url(f"DATA:image/jpeg;charset=utf-8;base64,{text}", 256) == data


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("data:image/png,AAAA", "must have the form"),
        ("data:image/png;base64", "must have the form"),
        ("data:image/png;base64,b'AAAA'", "valid base64"),
        ("data:image/png;base64,AAé\ud800", "valid base64"),
        ("data:image/png;base64," + "A" * 135, r"at most 100 bytes \(--max-image-bytes\)"),
    ],
    ids=range(5),
)
def test_bad_data_urls(url, problem):
    with pytest.raises(BadImage, match=problem):
        read_data_url(url, 100)
