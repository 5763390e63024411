"""GGUF's block formats, against the `gguf` package."""

from dataclasses import replace

import gguf
import pytest
import torch

from tests.support.blocks import gguf_values, random_blocks
from tgi_py.kernels.blocks import dequantize_blocks
from tgi_py.kernels.operands import Blocks
from tgi_py.specs.block_formats import BLOCK_FORMATS
from tgi_py.specs.ggml import GGML_TYPES, GGML_TYPES_BY_NAME
from tgi_py.weights.blocks import cut_columns


def test_the_table_of_types_is_the_gguf_packages():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = GGML_TYPES[kind.value]
        assert ours.name == kind.name
        if kind.name != "Q8_1":  # which no file holds; ggml has since made its two floats fp16
            assert (ours.block_size, ours.block_bytes) == sizes
    for name, form in BLOCK_FORMATS.items():
        ours = GGML_TYPES_BY_NAME[name]
        assert (ours.block_size, ours.block_bytes) == (form.size, form.nbytes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_any_bytes_have_the_values_that_gguf_gives(name):
    """Scales too: subnormal, infinite and NaN."""
    form, generator = BLOCK_FORMATS[name], torch.Generator().manual_seed(0)
    data = torch.randint(256, (700, 3 * form.nbytes), generator=generator, dtype=torch.uint8)
    weight = Blocks(form, data)
    actual, expected = dequantize_blocks(weight), gguf_values(weight)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("columns", "blocks"), [(range(256, 768), 2), (range(250, 260), 2), (range(1023, 1024), 1)]
)
def test_a_slice_holds_only_the_blocks_that_it_touches(columns, blocks):
    weight = random_blocks("Q6_K", 5, 1024)
    part = cut_columns(weight, columns)
    assert part.width == 256 * blocks
    assert (part.columns is None) == (len(columns) == part.width)
    assert torch.equal(dequantize_blocks(part), gguf_values(weight)[:, columns])


def test_a_slice_of_reordered_columns():
    stored = random_blocks("Q4_K", 5, 1024)
    order = torch.arange(1024).view(4, 2, 128).transpose(0, 1).flatten()
    weight, expected = replace(stored, columns=order.int()), torch.empty(5, 1024)
    expected[:, order] = gguf_values(stored)
    assert torch.equal(dequantize_blocks(weight), expected)
    half = cut_columns(weight, range(512, 1024))
    assert half.width == 512
    assert torch.equal(dequantize_blocks(half), expected[:, 512:])
