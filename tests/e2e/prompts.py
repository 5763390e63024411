"""Varied prompts, the long ones cut from text that ships with Python."""

import inspect
import json
import textwrap
from pydoc_data.topics import topics

SHORT = [
    "A",
    "The capital of France is",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY",
    "12 + 35 = 47\n81 - 19 = 62\n7 * 8 =",
    "Il était une fois, dans un village au bord de la mer, une vieille horlogère qui",
    "東京は日本の首都であり、人口は",
    "Привет! Как дела? 🙂🎉 👩‍👩‍👧 naïve café",
    "   \n\n\t\t  \n",
    "la " * 90,
    json.dumps([{"id": i, "even": i % 2 == 0, "name": f"item-{i * i}"} for i in range(12)]),
    "Dear team,\n\nThe release slips to Friday, because the migration is not yet",
    "| city | river |\n|---|---|\n| Paris | Seine |\n| Vienna | Danube |\n| Cairo |",
]
LONG = [
    (topics["truth"], 129),
    (topics["import"], 257),
    (inspect.getsource(textwrap), 511),
    (topics["execmodel"], 700),
    (topics["formatstrings"], 1000),
    (topics["specialnames"], 2000),
]


def varied_prompts(encode, max_tokens):
    """Twenty lists of ids."""
    return [encode(text) for text in SHORT] + [
        encode(text)[: min(length, max_tokens)] for text, length in LONG
    ]
