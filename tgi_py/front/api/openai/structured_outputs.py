"""vLLM's `structured_outputs` and its older `guided_*` fields, each as a `Grammar`."""

import re

from llguidance.gbnf_to_lark import any_to_lark

from tgi_py.front.api import grammars
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.decoding import decode_object
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.limits import MAX_GRAMMAR_RULES
from tgi_py.front.api.openai.request_types import OpenAiRequest, StructuredOutputs
from tgi_py.protocol.request import Grammar, GrammarKind
from tgi_py.system.offload import offload

_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object")
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")
_RULE = re.compile(r"::=|^\s*[?!]?[\w.-]+\s*(?:\[.*\]\s*)?:", re.MULTILINE)
# These would hand llguidance a schema or more rules, past the bounds on both.
_NESTED_GRAMMAR = re.compile(r"%\s*(json|lark)\b")


def grammar_field(body: OpenAiRequest) -> str:
    """The name of the field that constrains the output, for errors."""
    return next(iter(_constraints(body)), "response_format")


async def to_grammar(context: RequestContext, body: OpenAiRequest) -> Grammar | None:
    """The grammar of whichever field constrains the output, or None for free text."""
    grammar = await grammars.to_grammar(context, body.response_format, "response_format")
    constraints = _constraints(body)
    if len(fields := [*constraints, *(["response_format"] if grammar else [])]) > 1:
        raise invalid(fields[0], f"cannot be used together with `{fields[1]}`")
    if not constraints:
        return grammar
    [(field, outputs)] = constraints.items()
    context.admit()
    return await offload(lambda: _constraint_grammar(outputs, field), size=None)


def _constraint_grammar(outputs: StructuredOutputs, field: str) -> Grammar:
    grammars.check_size(outputs, field)
    if outputs.regex is not None:
        return grammars.regex_grammar(outputs.regex)
    if outputs.choice is not None:
        literals = (_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in outputs.choice)
        return Grammar(GrammarKind.REGEX, "|".join(literals))
    if outputs.grammar is not None:
        return _context_free_grammar(outputs.grammar, field)
    schema = decode_object(outputs.json, field) if isinstance(outputs.json, str) else outputs.json
    whitespace = "" if outputs.disable_any_whitespace else outputs.whitespace_pattern
    return grammars.schema_grammar(
        schema or {"type": "object"}, field, strict=True, whitespace=whitespace
    )


def _constraints(body: OpenAiRequest) -> dict[str, StructuredOutputs]:
    """Each of vLLM's constraints that is given, in the newer form, by its field's name."""
    found = {}
    if outputs := body.structured_outputs:
        given = [name for name in _CONSTRAINTS if getattr(outputs, name) not in (None, False)]
        if len(given) != 1:
            raise invalid("structured_outputs", f"must have one of {', '.join(_CONSTRAINTS)}")
        found[f"structured_outputs.{given[0]}"] = outputs
    for name in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{name}")) is not None:
            found[f"guided_{name}"] = StructuredOutputs(
                **{name: value}, whitespace_pattern=body.guided_whitespace_pattern
            )
    return found


def _context_free_grammar(text: str, field: str) -> Grammar:
    """`text` is in Lark's syntax, or in the EBNF of llama.cpp and XGrammar (GBNF)."""
    if (num_rules := len(_RULE.findall(text))) > MAX_GRAMMAR_RULES:
        raise invalid(field, f"may have at most {MAX_GRAMMAR_RULES} rules. Given: {num_rules}")
    if nested := _NESTED_GRAMMAR.search(text):
        raise invalid(field, f"cannot use `%{nested[1]}`")
    try:
        return Grammar(GrammarKind.LARK, any_to_lark(text))
    except Exception as error:  # the converter raises nothing narrower
        problem = " ".join(str(error).split())[:200]
        raise invalid(field, f"is not valid GBNF, and has no Lark `start:` ({problem})") from None
