"""Rewords the engine's length errors, which are TGI's, for callers of the other APIs."""

from collections.abc import Iterator
from contextlib import contextmanager

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.errors import ContextLengthExceeded
from tgi_py.front.engine.info import EngineInfo, PromptTooLong
from tgi_py.front.engine.prompt_encoder import TooManyTokens


@contextmanager
def length_errors_naming(info: EngineInfo, prompt: str, max_tokens: str) -> Iterator[None]:
    """Errors of length name these two fields, in the words that OpenAI's clients match."""
    try:
        yield
        return
    except TooManyTokens as error:
        problem = f"may have at most {error.limit}. Given: {error.at_least} or more"
    except PromptTooLong as error:
        if error.num_tokens > info.max_input_tokens:
            problem = f"may have at most {info.max_input_tokens}. Given: {error.num_tokens}"
        else:
            problem = f"has {error.num_tokens}, and `{max_tokens}` asks for {error.requested} more"
    except InvalidRequest as error:
        if error.field == "inputs":
            message = error.message.replace("`inputs`", f"`{prompt}`")
            raise InvalidRequest(message, field=prompt) from None
        raise
    raise ContextLengthExceeded(
        f"This model's maximum context length is {info.max_total_tokens} tokens: "
        f"`{prompt}` {problem}",
        field=prompt,
    )
