"""`/generate` and `/generate_stream`: maps a request to the engine, and tokens to responses."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.answer import TokenStream, collect, text_of
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.grammars import to_grammar
from tgi_py.front.api.model_names import to_adapter
from tgi_py.front.api.tgi import types
from tgi_py.front.api.tgi.types import GenerateParameters, GenerateRequest
from tgi_py.front.engine.generation import Generation
from tgi_py.protocol.request import LogprobOptions, OutputToken, Request, SamplingParams


async def start(
    context: RequestContext, body: GenerateRequest, stream: bool, full_text: bool = False
) -> "GenerateAnswer":
    """Validates and submits a request. `full_text` is the default of `return_full_text`."""
    settings = context.settings
    # TGI samples when `parameters` is missing, but is greedy when it is `{}`.
    params = body.parameters or GenerateParameters(
        do_sample=settings.behaviour.samples_without_parameters
    )
    sampling = _sampling(context, params)
    best_of = parameters.check_limit(params.best_of or 1, "best_of", settings, "max_best_of")
    if best_of > 1:
        _check_best_of(params, sampling, stream)
    if stream and params.decoder_input_details:
        raise invalid("decoder_input_details", "== true is not supported when streaming tokens")
    if not body.inputs:
        raise invalid("inputs", "cannot be empty")
    if params.truncate and params.truncate > (limit := context.engine.info.max_input_tokens):
        problem = f"must be strictly positive and less than {limit}. Given: {params.truncate}"
        raise invalid("truncate", problem)
    top_n = max(
        parameters.check_limit(getattr(params, field) or 0, field, settings, "max_top_n_tokens")
        for field in ("top_n_tokens", "return_k_alternatives")
    )
    grammar_field = "grammar" if params.grammar else "response_format"
    request = Request(
        max_new_tokens=params.max_new_tokens,
        sampling=sampling,
        logprob_options=LogprobOptions(
            top_n=top_n, prompt_logprobs=bool(params.decoder_input_details)
        ),
        stop=parameters.to_stops(params.stop, settings),
        keep_stop=True,
        ignore_eos=bool(params.ignore_eos_token),
        grammar=await to_grammar(context, params.grammar or params.response_format, grammar_field),
        adapter=await to_adapter(context, params),
        priority=params.priority or 0,
        cache_salt=params.cache_salt or body.cache_salt or "",
        prompt=[],
    )
    request = await context.with_prompt(request, body.inputs, "inputs", truncate=params.truncate)
    streams = await context.submit([request], best_of, grammar_field)
    if params.return_full_text is not None:
        full_text = params.return_full_text
    return GenerateAnswer(context, params, streams, body.inputs if full_text else "")


def _sampling(context: RequestContext, params: GenerateParameters) -> SamplingParams:
    is_warped = {params.temperature, params.top_p, params.typical_p} - {None, 1.0}
    sampling = parameters.to_sampling(
        context,
        params,
        samples=bool(params.do_sample or params.top_k or is_warped),
        top_k=params.top_k,
        top_p=params.top_p,
        typical_p=params.typical_p,
    )
    tgi_penalties = context.settings.behaviour.tgi_penalties
    return replace(sampling, watermark=bool(params.watermark), tgi_penalties=tgi_penalties)


def _check_best_of(params: GenerateParameters, sampling: SamplingParams, stream: bool) -> None:
    if stream:
        raise invalid("best_of", "!= 1 is not supported when streaming tokens")
    if not sampling.temperature:
        raise invalid("best_of", "> 1 needs sampling: set `do_sample`")
    if params.seed is not None:
        raise invalid("seed", "must not be set when `best_of` > 1")


@dataclass(slots=True)
class GenerateAnswer:
    """The `Answer` of the native routes. With `best_of`, the highest mean logprob wins."""

    context: RequestContext
    params: GenerateParameters
    streams: list[TokenStream]
    prefix: str  # the prompt, if it is to be returned

    async def response(self) -> types.GenerateResponse:
        outputs = await collect(self.streams)
        return await self.context.build_reply(lambda: self._response(outputs))

    def _response(self, outputs: list[list[OutputToken]]) -> types.GenerateResponse:
        sequences = zip(self.context.generations, outputs, strict=True)
        (best, tokens), *others = sorted(
            sequences, key=lambda sequence: -fmean(token.logprob for token in sequence[1])
        )
        text = self.prefix + text_of(tokens)
        if not (self.params.details or self.params.decoder_input_details):
            return types.GenerateResponse(text)
        runners_up = [
            types.BestOfSequence(
                generated_text=self.prefix + text_of(other_tokens),
                **self._details(other, other_tokens),
            )
            for other, other_tokens in others
        ]
        details = types.Details(
            prompt_tokens=len(best.request.prompt),
            skipped_tokens=best.accepted_drafts,
            best_of_sequences=runners_up or None,
            **self._details(best, tokens),
        )
        return types.GenerateResponse(text, details)

    async def events(self) -> AsyncGenerator[list[types.StreamResponse], None]:
        pieces: list[str] = []
        async for tokens in self.streams[0]:
            events = []
            for token in tokens:
                pieces.append(token.delta)
                top = self._top_tokens(token) if self.params.top_n_tokens else None
                events.append(
                    types.StreamResponse(len(pieces), self._to_token(token), None, None, top)
                )
            if tokens[-1].finish:
                events[-1].generated_text = self.prefix + "".join(pieces)
                events[-1].details = self._stream_details() if self.params.details else None
            yield events

    def _details(self, generation: Generation, tokens: list[OutputToken]) -> dict[str, Any]:
        prefill = []
        if self.params.decoder_input_details:
            logprobs = [None, *generation.prompt_logprobs]
            prefill = list(map(self._to_prefill_token, generation.request.prompt, logprobs))
        return {
            "finish_reason": tokens[-1].finish,
            "generated_tokens": len(tokens),
            "seed": _seed(generation),
            "prefill": prefill,
            "tokens": list(map(self._to_token, tokens)),
            "top_tokens": list(map(self._top_tokens, tokens)) if self.params.top_n_tokens else None,
        }

    def _stream_details(self) -> types.StreamDetails:
        generation = self.context.generations[0]
        assert generation.finish
        return types.StreamDetails(
            finish_reason=generation.finish,
            generated_tokens=generation.generated,
            seed=_seed(generation),
            input_length=len(generation.request.prompt),
            prompt_tokens=len(generation.request.prompt),
            skipped_tokens=generation.accepted_drafts,
        )

    def _to_token(self, token: OutputToken) -> types.Token:
        result = types.Token(token.id, token.text, token.logprob, token.special)
        if token.top and (count := self.params.return_k_alternatives):
            result.alternative_tokens = [
                self._to_prefill_token(*other) for other in token.top[:count]
            ]
        return result

    def _top_tokens(self, token: OutputToken) -> list[types.Token]:
        tokenizer = self.context.tokenizer
        return [
            types.Token(other, tokenizer.token_text(other), logprob, other in tokenizer.special_ids)
            for other, logprob in (token.top or [])[: self.params.top_n_tokens]
        ]

    def _to_prefill_token(self, token_id: int, logprob: float | None) -> types.PrefillToken:
        return types.PrefillToken(token_id, self.context.tokenizer.token_text(token_id), logprob)


def _seed(generation: Generation) -> int | None:
    sampling = generation.request.sampling
    return sampling.seed if sampling.temperature else None
