"""Maps a native request to the engine, and its tokens to native replies."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.answer import Source, collect, text_of
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.grammars import to_grammar
from tgi_py.front.api.tgi import types
from tgi_py.front.api.tgi.types import GenerateParameters, GenerateRequest
from tgi_py.front.engine.generation import Generation
from tgi_py.protocol.request import LogprobOptions, OutputToken, Request, SamplingParams
from tgi_py.settings.modes import Mode


async def start(
    call: RequestContext, body: GenerateRequest, stream: bool, full_text: bool = False
) -> "NativeAnswer":
    """`full_text` is the route's default for `return_full_text`."""
    settings = call.settings
    # TGI samples when the key is missing, and is greedy when it is empty.
    given = body.parameters or GenerateParameters(
        do_sample=settings.behaviour.samples_without_parameters
    )
    sampling = _sampling(given, settings.behaviour)
    best_of = parameters.at_most(given.best_of or 1, "best_of", settings, "max_best_of")
    if best_of > 1:
        _check_best_of(given, sampling, stream)
    if stream and given.decoder_input_details:
        raise invalid("decoder_input_details", "== true is not supported when streaming tokens")
    if not body.inputs:
        raise invalid("inputs", "cannot be empty")
    if given.truncate and given.truncate > (most := call.engine.info.max_input_tokens):
        problem = f"must be strictly positive and less than {most}. Given: {given.truncate}"
        raise invalid("truncate", problem)
    top_n = max(
        parameters.at_most(getattr(given, field) or 0, field, settings, "max_top_n_tokens")
        for field in ("top_n_tokens", "return_k_alternatives")
    )
    shape_field = "grammar" if given.grammar else "response_format"
    request = Request(
        max_new_tokens=given.max_new_tokens,
        sampling=sampling,
        logprob_options=LogprobOptions(
            top_n=top_n, prompt_logprobs=bool(given.decoder_input_details)
        ),
        stop=parameters.to_stops(given.stop, settings),
        keep_stop=True,
        ignore_eos=bool(given.ignore_eos_token),
        grammar=to_grammar(given.grammar or given.response_format, shape_field),
        adapter=parameters.to_adapter(call, given),
        prompt=await call.encode(body.inputs, truncate=given.truncate),
    )
    sources = await call.submit(parameters.variants(request, best_of), shape_field)
    if given.return_full_text is not None:
        full_text = given.return_full_text
    return NativeAnswer(call, given, sources, body.inputs if full_text else "")


def _sampling(given: GenerateParameters, mode: Mode) -> SamplingParams:
    temperature = 1.0 if given.temperature is None else given.temperature
    top_p, typical_p = parameters.kept_mass(given.top_p), parameters.kept_mass(given.typical_p)
    samples = given.do_sample or temperature != 1 or given.top_k or min(top_p, typical_p) < 1
    return replace(
        parameters.to_sampling(given, temperature if samples else 0.0),
        top_k=given.top_k or 0,
        top_p=top_p,
        typical_p=typical_p,
        watermark=bool(given.watermark),
        tgi_penalties=mode.tgi_penalties,
    )


def _check_best_of(given: GenerateParameters, sampling: SamplingParams, stream: bool) -> None:
    if stream:
        raise invalid("best_of", "!= 1 is not supported when streaming tokens")
    if not sampling.temperature:
        raise invalid("best_of", "> 1 needs sampling: set `do_sample`")
    if given.seed is not None:
        raise invalid("seed", "must not be set when `best_of` > 1")


@dataclass(slots=True)
class NativeAnswer:
    call: RequestContext
    given: GenerateParameters
    sources: list[Source]
    prefix: str  # the prompt, if it is to be returned

    async def whole(self) -> types.GenerateResponse:
        sequences = zip(self.call.generations, await collect(self.sources), strict=True)
        (best, tokens), *others = sorted(
            sequences, key=lambda sequence: -fmean(token.logprob for token in sequence[1])
        )
        text = self.prefix + text_of(tokens)
        if not (self.given.details or self.given.decoder_input_details):
            return types.GenerateResponse(text)
        losers = [
            types.BestOfSequence(
                generated_text=self.prefix + text_of(its_tokens), **self._details(other, its_tokens)
            )
            for other, its_tokens in others
        ]
        details = types.Details(
            prompt_tokens=len(best.request.prompt),
            skipped_tokens=best.accepted_drafts,
            best_of_sequences=losers or None,
            **self._details(best, tokens),
        )
        return types.GenerateResponse(text, details)

    async def events(self) -> AsyncGenerator[list[types.StreamResponse], None]:
        pieces: list[str] = []
        async for tokens in self.sources[0]:
            events = []
            for token in tokens:
                pieces.append(token.delta)
                top = self._top(token) if self.given.top_n_tokens else None
                events.append(types.StreamResponse(len(pieces), self._show(token), None, None, top))
            if tokens[-1].finish:
                events[-1].generated_text = self.prefix + "".join(pieces)
                events[-1].details = self._stream_details() if self.given.details else None
            yield events

    def _details(self, generation: Generation, tokens: list[OutputToken]) -> dict[str, Any]:
        prefill = []
        if self.given.decoder_input_details:
            scores = [None, *generation.prompt_logprobs]
            prefill = list(map(self._scored, generation.request.prompt, scores))
        return {
            "finish_reason": tokens[-1].finish,
            "generated_tokens": len(tokens),
            "seed": _seed(generation),
            "prefill": prefill,
            "tokens": list(map(self._show, tokens)),
            "top_tokens": list(map(self._top, tokens)) if self.given.top_n_tokens else None,
        }

    def _stream_details(self) -> types.StreamDetails:
        generation = self.call.generations[0]
        assert generation.finish
        return types.StreamDetails(
            finish_reason=generation.finish,
            generated_tokens=generation.generated,
            seed=_seed(generation),
            input_length=len(generation.request.prompt),
            prompt_tokens=len(generation.request.prompt),
            skipped_tokens=generation.accepted_drafts,
        )

    def _show(self, token: OutputToken) -> types.Token:
        shown = types.Token(token.id, token.text, token.logprob, token.special)
        if token.top and (count := self.given.return_k_alternatives):
            shown.alternative_tokens = [self._scored(*other) for other in token.top[:count]]
        return shown

    def _top(self, token: OutputToken) -> list[types.Token]:
        tokenizer = self.call.tokenizer
        return [
            types.Token(other, tokenizer.token_text(other), logprob, other in tokenizer.special_ids)
            for other, logprob in (token.top or [])[: self.given.top_n_tokens]
        ]

    def _scored(self, token_id: int, logprob: float | None) -> types.PrefillToken:
        return types.PrefillToken(token_id, self.call.tokenizer.token_text(token_id), logprob)


def _seed(generation: Generation) -> int | None:
    sampling = generation.request.sampling
    return sampling.seed if sampling.temperature else None
