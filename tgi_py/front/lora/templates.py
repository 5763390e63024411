"""Reads the chat template that an adapter was saved with."""

import logging

from tgi_py.errors import Fault
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.text.files import TEMPLATE_FOLDER
from tgi_py.store.documents import plain_json, plain_text
from tgi_py.store.repo import Repo
from tgi_py.system.tasks import gather_or_cancel

log = logging.getLogger(__name__)

_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_MAX_FILE_BYTES = 4 << 20
_MAX_FILES = 16
_MAX_TEMPLATE_CHARACTERS = 1 << 18  # it stays in memory with every adapter that was looked up


async def read_template(repo: Repo) -> ChatTemplate | None:
    """None if the adapter has none, or none that can be parsed. Raises `Fault` if a read fails."""
    await gather_or_cancel(map(repo.look_up, _FILES))
    named = [name for name in repo.listing.files if name.startswith(TEMPLATE_FOLDER)]
    files = {name: repo.listing.files[name] for name in (*_FILES, *named) if name in repo}
    if len(files) > _MAX_FILES or any(file.size > _MAX_FILE_BYTES for file in files.values()):
        log.warning("The chat template of %s is not used: it is too large", repo.listing.title)
        return None
    contents = await gather_or_cancel(map(repo.read, files))
    try:
        template = ChatTemplate(
            {
                name: (plain_json if name.endswith(".json") else plain_text)(data, name)
                for name, data in zip(files, contents, strict=True)
            }
        )
    except Fault as fault:  # plain prompts need none of these files
        log.warning("The chat template of %s is not used: %s", repo.listing.title, fault.problem)
        return None
    if template.size > _MAX_TEMPLATE_CHARACTERS:
        log.warning("The chat template of %s is not used: it is too large", repo.listing.title)
        return None
    return template if template.names else None
