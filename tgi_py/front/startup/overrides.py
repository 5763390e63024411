"""Applies the flags that replace a model's own tokenizer config, chat template and processor."""

import json
import os
from pathlib import Path

from tgi_py.errors import Fault, TemplateError
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.settings import Settings
from tgi_py.specs.vision.processor import image_processor_config
from tgi_py.store.documents import parse_json, plain_json, plain_text
from tgi_py.store.sources.disk import unreadable


def override_files(files: dict[str, bytes], settings: Settings) -> None:
    """Changes a model's small files in place. Raises `Fault`."""
    if path := settings.tokenizer_config_path:
        data = files["tokenizer_config.json"] = plain_json(_read(path), path)
        if "chat_template" in parse_json(data, path):
            _remove_templates(files)
    if template := settings.chat_template:
        given = _chat_template_file(template)
        _remove_templates(files)
        files |= given
    if settings.image_processor_kwargs and (config := image_processor_config(files)):
        overrides = json.loads(settings.image_processor_kwargs)
        if "size" in overrides:  # Qwen's older keys would win over it
            config.pop("min_pixels", None)
            config.pop("max_pixels", None)
        # In the file, so that the vision tower's buffers are sized for the same images.
        processor = {"chat_template": config.pop("chat_template", None)}
        processor["image_processor"] = config | overrides
        files["processor_config.json"] = json.dumps(processor).encode()


def _chat_template_file(given: str) -> dict[str, bytes]:
    """The template of --chat-template, as a model's file. It must compile."""
    remedy = "give a file with a Jinja template, or the template's text"
    if "{{" in given or "{%" in given:
        data = given.encode(errors="replace")
    elif os.path.exists(os.path.expanduser(given)):
        data = plain_text(_read(given), given)
    else:
        raise Fault("bad-flag", f"--chat-template names {given}, which does not exist", remedy)
    # Such a template, or a tokenizer_config.json given by mistake, would drop every message.
    if b"messages" not in data or data.lstrip().startswith((b'{"', b"{\n", b"{\r")):
        raise Fault("bad-flag", "--chat-template is not a template that renders `messages`", remedy)
    file = {"chat_template.jinja": data}
    try:
        ChatTemplate(file).check()
    except TemplateError as error:
        raise Fault("bad-flag", f"With --chat-template, {error.message}", remedy) from None
    return file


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
