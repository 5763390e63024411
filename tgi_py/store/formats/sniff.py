"""Recognises files that are not what their name says: LFS pointers, error pages and the like."""

import re

from tgi_py.errors import Fault
from tgi_py.store.errors import HashMismatch
from tgi_py.store.files import RepoFile, format_bytes

HEAD_BYTES = 512

_LFS_POINTER = re.compile(
    rb"(?:\xef\xbb\xbf)?version https://git-lfs\S+\s.*?size (\d{1,15})", re.DOTALL
)
_ERROR_PAGE = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)\b", re.IGNORECASE
)
_LINK_AS_TEXT = re.compile(rb"(?:\.\./)*(?:blobs|\.git/annex|/annex)/\S+\s*")


def sniff(file: RepoFile, head: bytes, where: str, remedy: str) -> None:
    """Raises the fault that a file's size and first bytes show, if any."""
    head = head[:HEAD_BYTES]
    expected = f", where {file.true_size:,} bytes were expected" if file.true_size else ""
    if pointer := _LFS_POINTER.match(head):
        size = int(pointer[1])
        raise Fault(
            "lfs-pointer",
            f"{where} is a Git LFS pointer, not the file of {size:,} bytes ({format_bytes(size)}) "
            "that it stands for",
            "run `git lfs install && git lfs pull` in the clone that it came from",
        )
    if _ERROR_PAGE.match(head) and not file.name.endswith((".jinja", ".txt")):
        raise Fault(
            "error-page",
            f"{where} is an HTML or XML error page of {file.size:,} bytes{expected}",
            remedy,
        )
    if _LINK_AS_TEXT.fullmatch(head):
        raise Fault(
            "link-as-text",
            f"{where} is a symbolic link saved as text ({head.decode(errors='replace').strip()})",
            "copy it again following links (`cp -rL`, `rclone -L`)",
        )
    if file.true_size not in (None, file.size):
        raise wrong_size(where, file.size, file.true_size or 0, remedy)
    if head and not any(head):
        raise Fault("file-zeroed", f"{where} begins with zeros instead of its content", remedy)


def wrong_size(where: str, size: int, expected: int, remedy: str) -> Fault:
    state = "is empty" if size == 0 else "is cut short" if size < expected else "is too long"
    problem = f"{where} {state}: it has {size:,} bytes, where {expected:,} were expected"
    return Fault("wrong-size", problem, remedy)


def wrong_hash(where: str, actual: str, file: RepoFile, remedy: str) -> Fault:
    return HashMismatch(
        f"{where} is damaged: its hash is {actual}, where {file.digest} was expected",
        remedy,
    )
