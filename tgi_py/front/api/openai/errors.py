"""Errors in the format of OpenAI's chat and text completions."""

from tgi_py.errors import RequestError
from tgi_py.front.api.errors import client_message
from tgi_py.front.api.openai.reply_types import ErrorDetails, OpenAiError


def error_body(error: RequestError) -> OpenAiError:
    message, code = client_message(error), getattr(error, "code", None)
    return OpenAiError(ErrorDetails(message, error.error_type, error.field, error.status, code))
