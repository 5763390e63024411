"""Random matrices in GGUF's block formats, most of which the `gguf` package cannot write."""

import gguf
import torch

from tgi_py.kernels.operands import Blocks
from tgi_py.specs.block_formats import BLOCK_FORMATS


def gguf_values(weight):
    """The stored columns, as the `gguf` package reads them."""
    kind = gguf.GGMLQuantizationType[weight.format.name]
    return torch.from_numpy(gguf.dequantize(weight.data.contiguous().numpy(), kind))


def random_blocks(name, outputs, width, generator=None):
    """Every bit is random, except that the scales give each row a norm of about 1."""
    form = BLOCK_FORMATS[name]
    shape = outputs * width // form.size, form.nbytes
    data = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    weight = Blocks(form, data.view(outputs, -1))
    if form.exponent_scale:
        data[:, form.scale_at] = data[:, form.scale_at] % 3 + 125 - width.bit_length() // 2
        return weight
    places = [at for at in (form.scale_at, form.offset_at) if at is not None]
    factors = torch.randn(len(places), len(data), 1, generator=generator)

    def set_scales(divisor):
        for at, factor in zip(places, factors, strict=True):
            data[:, at : at + 2] = (factor / divisor).half().view(torch.uint8)

    set_scales(1)
    set_scales(gguf_values(Blocks(form, weight.data[:32])).norm(dim=1).mean())
    return weight
