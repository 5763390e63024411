"""The soak's model and its well-behaved requests, and what of a reply must never change."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.images import image_part, picture, text_part
from tests.support.notations import trl_template
from tests.support.tiny_vision import make_tiny_vision
from tests.support.vision_tokenizer import write_vision_tokenizer

Json = dict[str, Any]

_WORDS = ["the", "user", "asks", "a", "small", "model", "one", "two", "three"]
_NUM_IMAGES = 20


class Case(NamedTuple):
    """One request."""

    kind: str
    path: str
    body: Json


def make_model(folder: Path) -> Path:
    """A tiny random Qwen3.5, with its real chat template: a hybrid that sees, thinks and calls."""
    folder, _ = make_tiny_vision(folder, "qwen3_5", text={"max_position_embeddings": 4096})
    write_vision_tokenizer(folder, "qwen3_5")
    (folder / "chat_template.json").unlink()
    template = trl_template("qwen3_5_think").replace("<|im_end|>", "</s>")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def random_case(rng: random.Random, sees: bool) -> Case:
    """A plain prompt, or a chat with tools, reasoning or an image. Many share a prefix."""
    text = "Once upon a time there was a small model. " * rng.randrange(4)
    text += " ".join(rng.choices(_WORDS, k=rng.randint(1, 12)))
    kind = rng.choice(["plain", "plain", "tools", "reasoning", "image" if sees else "plain"])
    fields: Json = {"priority": rng.choice([-1, 0, 0, 1]), "cache_salt": rng.choice(["", "a"])}
    stream = rng.random() < 0.5
    if kind == "plain":
        fields |= rng.choice(
            [
                {},
                {"do_sample": True, "seed": rng.randrange(1 << 32), "top_p": 0.9},
                {"repetition_penalty": 1.3, "stop": ["e"]},
                {"grammar": {"type": "regex", "value": "[a-z ]{3,40}"}},
            ]
        )
        parameters = {"max_new_tokens": rng.randint(1, 24), "details": True, **fields}
        return Case(kind, "/", {"inputs": text, "parameters": parameters, "stream": stream})

    content: Any = text
    fields |= {"seed": rng.randrange(1 << 32), "logprobs": True, "stream": stream, "max_tokens": 32}
    if kind == "image":
        content = [image_part(picture(48, 32, rng.randrange(_NUM_IMAGES))), text_part(text)]
    elif kind == "reasoning":
        fields["thinking_token_budget"] = rng.randint(1, 12)
    else:
        schema = {"properties": {"word": {"enum": rng.sample(_WORDS, 2)}}, "required": ["word"]}
        fields["tools"] = [{"type": "function", "function": {"name": "say", "parameters": schema}}]
        fields |= {"tool_choice": "say", "thinking_token_budget": 4, "max_tokens": 160}
    messages = [{"role": "user", "content": content}]
    return Case(kind, "/v1/chat/completions", {"messages": messages, **fields})


def answer_of(replies: list[Json]) -> Any:
    """The tokens, logprobs, text and calls of a reply or of its chunks. None if it is cut short."""
    last = replies[-1]
    if "choices" not in last:
        if not last.get("details"):
            return None
        return [each["token"] for each in replies] if "token" in last else last["details"]["tokens"]
    choices = [choice for reply in replies for choice in reply["choices"]]
    messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    calls = [call["function"] for each in messages for call in each.get("tool_calls") or ()]
    if not choices[-1]["finish_reason"]:
        return None
    return {
        "finish": choices[-1]["finish_reason"],
        "logprobs": [each for c in choices for each in (c["logprobs"] or {}).get("content") or ()],
        "reasoning": "".join(each.get("reasoning_content") or "" for each in messages),
        "content": "".join(each.get("content") or "" for each in messages),
        "calls": "".join(
            (each.get("name") or "") + (each.get("arguments") or "") for each in calls
        ),
    }
