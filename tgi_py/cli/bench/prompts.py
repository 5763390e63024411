"""Prompts of a known length, made without the server's tokenizer."""

import random

# After a space, each of these is one token in the common English vocabularies.
_WORDS = """
    time year people way day man thing world life hand part child eye woman place work week case
    point company number group problem fact water room mother area money story month book job word
    business issue side kind head house service friend father power hour game line end member law
    car city name team minute idea body back parent face level office door health person art war
    history party result change morning reason research girl moment air teacher force education
    good new first last long great little own other old right big high different small large next
    early young important few public bad same able be have do say get make go know take see come
    think look want give use find tell ask seem feel try leave call the of and to in for on with
""".split()  # noqa: SIM905


def prompt(tokens: int) -> str:
    """Random words, new on each call, so that no server has them in a prefix cache."""
    return "".join(f" {word}" for word in random.choices(_WORDS, k=tokens))
