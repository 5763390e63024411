import pytest

from tests.support.tiny_vision import make_tiny_vision


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """tiny_vision(name) gives a checkpoint's folder, and the model that wrote it."""
    made = {}

    def make(name):
        if name not in made:
            made[name] = make_tiny_vision(tmp_path_factory.mktemp(name), name)
        return made[name]

    return make
