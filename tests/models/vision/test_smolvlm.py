"""SmolVLM-256M's tower, on its trained weights."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.images import picture
from tests.support.loading import load_on, prepare_load
from tgi_py.protocol.media import ImagePixels


@pytest.mark.slow
def test_features_are_those_of_transformers(smolvlm):
    tile = np.array(picture(512, 512))
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    with torch.no_grad():
        normalized = torch.from_numpy(tile).permute(2, 0, 1) / 127.5 - 1
        (expected,) = oracle.model.get_image_features(normalized[None, None]).pooler_output
    pixels = ImagePixels(digest=b"", data=tile.tobytes(), shape=(1, 512, 512))

    # By default an x86 CPU multiplies in 16 bits.
    for dtype, tolerance in (("float32", 1e-4), (None, 5e-3)):
        load, _ = prepare_load(smolvlm, device="cpu", dtype=dtype, threads=1)
        rows = load_on(load, None).tower.encode(pixels).finish()
        assert ((rows - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
