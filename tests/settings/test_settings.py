import pytest

from tgi_py.errors import Fault
from tgi_py.settings import Settings


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_batch_size": 0}, "--max-batch-size cannot be '0': use a whole number from 1"),
        ({"max_batch_size": 1.5}, "--max-batch-size cannot be '1.5'"),
        ({"max_batch_size": True}, "--max-batch-size cannot be 'True'"),
        ({"quantize": "int7"}, "did you mean int"),
        ({"cuda_memory_fraction": float("nan")}, "above 0 and at most 1"),
        ({"cuda_graphs": (1, -2)}, "--cuda-graphs cannot be '1,-2'"),
        ({"revision": {}}, "--revision cannot be a dict"),
        ({"mode": "vllm"}, "use one of tgi, lorax"),
        ({"max_input_tokens": 8, "max_total_tokens": 8}, "8 is not less than"),
        ({"port": -1, "threads": 0}, "(?s)--threads.*--port"),
    ],
)
def test_settings_refuse_what_their_flags_refuse(fields, message):
    with pytest.raises(Fault, match=message):
        Settings(**fields)
