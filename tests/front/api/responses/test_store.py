"""The store keeps within its budget, and drops what was used longest ago."""

from tgi_py.front.api.responses.reply_types import MessageItem, OutputText, Response
from tgi_py.front.api.responses.store import ResponseStore, item_id


def response(name, text="x" * 10_000):
    id = item_id("msg", f"resp_{name}", 0)
    item = MessageItem("assistant", [OutputText(text)], id=id, status="completed")
    fields = dict.fromkeys(Response.__struct_fields__) | {"id": f"resp_{name}", "output": [item]}
    return Response(**fields)


def test_the_least_recently_used_goes_first():
    store = ResponseStore(max_bytes=70_000)  # each takes a little over 20,000
    assert all(store.add(response(name), []) for name in "abc")
    assert b"xxx" in store.get_item("msg_a_0")
    assert store.add(response("d"), [])
    assert [name for name in "abcd" if store.get(f"resp_{name}")] == ["a", "c", "d"]
    assert store.get_item("msg_b_0") is store.get_item("msg_a_1") is None


def test_one_that_is_too_large_evicts_nothing_and_deleting_frees_room():
    store = ResponseStore(max_bytes=50_000)
    assert store.add(response("a"), []) and store.add(response("b"), [])
    assert not store.add(response("c", ""), [b"x" * 50_000])
    assert store.delete("resp_b") and not store.delete("resp_b")
    assert store.add(response("d"), [])
    assert [name for name in "abcd" if store.get(f"resp_{name}")] == ["a", "d"]
