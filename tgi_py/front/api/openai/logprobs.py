"""A generated token's log probability, in the form of OpenAI's chat and Responses APIs."""

from tgi_py.front.api.openai.reply_types import ChatLogprob, TopLogprob
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.request import OutputToken


def chat_logprob(tokenizer: Tokenizer, token: OutputToken) -> ChatLogprob:
    def fields(token_id: int, logprob: float) -> tuple[str, float, list[int]]:
        return tokenizer.token_text(token_id), logprob, list(tokenizer.token_bytes(token_id))

    alternatives = [TopLogprob(*fields(*other)) for other in token.top or ()]
    return ChatLogprob(*fields(token.id, token.logprob), alternatives)
