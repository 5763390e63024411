import pytest

from tests.support.tiny import tiny_model, write_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **config) gives a checkpoint's folder, and the model that wrote it."""
    made = {}

    def make(family, **changes):
        key = repr((family, changes))
        if key not in made:
            folder, model = tmp_path_factory.mktemp(family), tiny_model(family, **changes)
            model.save_pretrained(folder)
            write_tokenizer(folder)
            made[key] = folder, model
        return made[key]

    return make
