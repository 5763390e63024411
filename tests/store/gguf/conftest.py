from types import SimpleNamespace

import pytest

from tests.support.gguf_files import convert, save_distinct, write


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama, as transformers saves it and as a GGUF file in F32."""
    folder = tmp_path_factory.mktemp("llama")
    model = save_distinct(folder, "llama")
    metadata, tensors = convert(folder, "llama")
    file = write(tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf", metadata, tensors)
    return SimpleNamespace(
        folder=folder, model=model, metadata=metadata, tensors=tensors, file=file
    )
