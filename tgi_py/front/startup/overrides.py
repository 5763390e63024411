"""Applies the flag that replaces a model's own chat template."""

from pathlib import Path

from tgi_py.settings import Settings
from tgi_py.store.documents import plain_text
from tgi_py.store.sources.disk import unreadable


def override_files(files: dict[str, bytes], settings: Settings) -> None:
    """Changes a model's small files in place. Raises `Fault`."""
    if template := settings.chat_template:
        is_inline = "{{" in template or "{%" in template
        data = template.encode() if is_inline else plain_text(_read(template), template)
        _remove_templates(files)
        files["chat_template.jinja"] = data


def _remove_templates(files: dict[str, bytes]) -> None:
    """The model's template files would win over the template that the operator has given."""
    for name in [name for name in files if "chat_template" in name]:
        del files[name]


def _read(name: str) -> bytes:
    path = Path(name).expanduser()
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
