"""The responses kept in memory for `previous_response_id`, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from tgi_py.front.api.responses.reply_types import Response

ID_PREFIX = "resp_"

_OBJECT_OVERHEAD_BYTES = 200  # about what Python adds for each string that is kept


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A response and the conversation that led to it, as JSON, so that their size is known."""

    response: bytes
    input: tuple[bytes, ...]  # every item so far: dropping an earlier response breaks no chain
    output: dict[str, bytes]  # by the item's id

    @property
    def size(self) -> int:
        kept = (self.response, *self.input, *self.output.values())
        return sum(map(len, kept)) + _OBJECT_OVERHEAD_BYTES * len(kept)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id. It contains its response's, so finding an item needs no index."""
    return f"{prefix}_{response_id.removeprefix(ID_PREFIX)}_{index}"


class ResponseStore:
    """Stored responses by id. The least recently used are dropped to keep within `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._num_bytes = 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()

    def add(self, response: Response, input_items: Sequence[bytes]) -> bool:
        """Returns False if the response alone exceeds the budget, and so is not kept."""
        output = {item.id: msgspec.json.encode(item) for item in response.output}
        stored = StoredResponse(msgspec.json.encode(response), tuple(input_items), output)
        if stored.size > self.max_bytes:
            return False
        self._responses[response.id] = stored
        self._num_bytes += stored.size
        while self._num_bytes > self.max_bytes:
            self.delete(next(iter(self._responses)))
        return True

    def get(self, response_id: str) -> StoredResponse | None:
        if stored := self._responses.get(response_id):
            self._responses.move_to_end(response_id)
        return stored

    def get_item(self, item_id: str) -> bytes | None:
        stored = self.get(ID_PREFIX + item_id.partition("_")[2].rpartition("_")[0])
        return stored.output.get(item_id) if stored else None

    def delete(self, response_id: str) -> bool:
        """Returns whether the response was there."""
        if stored := self._responses.pop(response_id, None):
            self._num_bytes -= stored.size
        return stored is not None
