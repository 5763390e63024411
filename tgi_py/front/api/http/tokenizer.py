"""`/tokenize`, and the other routes through which a client uses the tokenizer."""

from aiohttp import web
from msgspec import Struct

from tgi_py.front.api import turn
from tgi_py.front.api.decoding import decode
from tgi_py.front.api.errors import BatchTooLarge, invalid
from tgi_py.front.api.http.messages import (
    caller_of,
    engine_of,
    json_response,
    large_json_response,
    read_body,
    read_json,
)
from tgi_py.front.api.limits import AddSpecialTokens, Count, Name
from tgi_py.front.api.openai.conversation import to_conversation
from tgi_py.front.api.openai.request_types import ChatRequest
from tgi_py.front.api.pooling.run import check_count
from tgi_py.front.api.tgi import describe
from tgi_py.front.api.tgi.types import ChatTokenizeResponse, GenerateRequest
from tgi_py.front.chat.format import Prompt
from tgi_py.front.engine.engine import Engine
from tgi_py.front.text.tokenizer import TokenSpan
from tgi_py.system.offload import checkpoint, offload, offload_if_large


class TokenizeTextRequest(GenerateRequest):
    """A text to tokenise. As in TGI, any body of `/generate` will do."""

    add_special_tokens: AddSpecialTokens | None = None


class TokenizeTextsRequest(Struct):
    """Several texts to tokenise, in TEI's form."""

    inputs: list[str]
    add_special_tokens: AddSpecialTokens | None = None


class TextToken(Struct, gc=False):
    """A token in TEI's form. One that the tokenizer added is `special`, and has no offsets."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class TokenizePromptRequest(Struct):
    """A text to tokenise, in vLLM's form."""

    prompt: str
    model: Name | None = None
    add_special_tokens: AddSpecialTokens | None = None


class TokenIds(Struct):
    """The reply to vLLM's form of `/tokenize`."""

    count: int
    max_model_len: int
    tokens: list[int]


class DetokenizeRequest(Struct):
    """Token ids to turn into text."""

    tokens: list[Count]
    model: Name | None = None


class DetokenizeResponse(Struct):
    """The text of some token ids, with that of special tokens."""

    prompt: str


class TokenizerInfo(Struct):
    """The texts of the model's special tokens, and its chat template. Null where it has none."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    model_max_length: int


class _Form(Struct):
    """The keys that show whose form a `/tokenize` body has."""

    inputs: object = None
    prompt: object = None
    messages: object = None


async def tokenize(request: web.Request) -> web.Response:
    """Answers in the form of TGI, TEI or vLLM, as it was asked."""
    engine, form = engine_of(request), decode(await read_body(request), _Form)
    if form.inputs is None and form.prompt is not None:
        body = await read_json(request, TokenizePromptRequest)
        text, add_special_tokens = engine.text, body.add_special_tokens is not False
        if prompt := await text.images.find_inline(body.prompt, "prompt", add_special_tokens):
            ids = await text.encode_chat(await text.images.load(prompt))
        else:
            ids = await text.encode(body.prompt, add_special_tokens)
    elif form.inputs is None and form.messages is not None:
        ids = await engine.text.encode_chat(await _render_chat(request))
    elif isinstance(form.inputs, list):
        texts = await _tokenize_texts(engine, await read_json(request, TokenizeTextsRequest))
        return await large_json_response(texts, sum(map(len, texts)))
    else:
        one = await read_json(request, TokenizeTextRequest)
        tokens = await describe.tokenize(engine, one.inputs, one.add_special_tokens is not False)
        return await large_json_response(tokens, len(tokens))
    return json_response(TokenIds(len(ids), engine.info.max_total_tokens, ids))


async def _tokenize_texts(engine: Engine, body: TokenizeTextsRequest) -> list[list[TextToken]]:
    check_count(engine.settings, "inputs", len(body.inputs))
    tokenizer, add_special_tokens = engine.text.tokenizer, body.add_special_tokens is not False
    in_bytes = engine.settings.behaviour.offsets_in_bytes

    def to_token(span: TokenSpan) -> TextToken:
        if span.id in tokenizer.special_ids and span.start == span.stop:
            return TextToken(span.id, tokenizer.token_text(span.id), True, None, None)
        return TextToken(span.id, span.text, False, span.start, span.stop)

    def tokenize_all() -> list[list[TextToken]]:
        texts, num_left = [], engine.text.max_tokens
        for text in body.inputs:
            checkpoint()
            engine.text.check_length(text, engine.text.max_tokens)
            spans = tokenizer.locate(text, add_special_tokens=add_special_tokens, in_bytes=in_bytes)
            if (num_left := num_left - len(spans)) < 0:
                problem = f"must have at most {engine.text.max_tokens} tokens in all"
                raise invalid("inputs", problem, BatchTooLarge)
            texts.append(list(map(to_token, spans)))
        return texts

    return await offload(tokenize_all, size=sum(map(len, body.inputs)))


async def chat_tokenize(request: web.Request) -> web.Response:
    engine, prompt = engine_of(request), await _render_chat(request)
    spans = await engine.text.tokenize_chat(prompt, engine.settings.behaviour.offsets_in_bytes)
    reply = ChatTokenizeResponse(await describe.simple_tokens(spans), prompt.text)
    return await large_json_response(reply, len(spans))


async def _render_chat(request: web.Request) -> Prompt:
    """The prompt of a chat's body. Only a caller who may list the adapters sees their templates."""
    engine, body = engine_of(request), await read_json(request, ChatRequest)
    model = (body.adapter_id or body.model) if caller_of(request).is_authorized else None
    return await turn.render(engine, to_conversation(body, engine.settings), model)


async def detokenize(request: web.Request) -> web.Response:
    engine, ids = engine_of(request), (await read_json(request, DetokenizeRequest)).tokens
    engine.info.check_token_ids("tokens", ids)
    text = await offload_if_large(
        lambda: engine.text.tokenizer.decode(ids, skip_special_tokens=False), size=len(ids)
    )
    return json_response(DetokenizeResponse(text))


async def tokenizer_info(request: web.Request) -> web.Response:
    engine = engine_of(request)
    tokenizer, template = engine.text.tokenizer, engine.text.template
    # GPT-2's files name no end token, and lm-eval cannot score a text without one.
    first_eos = next(map(tokenizer.token_text, tokenizer.eos_token_ids), None)
    return json_response(
        TokenizerInfo(
            bos_token=template.tokens.get("bos_token"),
            eos_token=template.tokens.get("eos_token", first_eos),
            pad_token=template.tokens.get("pad_token"),
            unk_token=template.tokens.get("unk_token"),
            chat_template=template.default_source,
            model_max_length=engine.info.max_total_tokens,
        )
    )
