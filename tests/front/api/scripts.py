"""What the scripted shard says when a prompt holds each cue. A list is spelt piece by piece."""

import json

CALLS = [
    {"name": "get_weather", "arguments": {"city": 'Pa}r"is\\', "days": {"first": 1}}},
    {"name": "get_time", "arguments": {}},
]
EMOJI = "🫠"
SCRIPTS = {
    "emoji": ["ð", "Ł", "«", "ł"],  # its four bytes, as a byte-level vocabulary spells them
    "alphabet": ["AB", "C", "DE", "F", "G"],
    "partial": ["AB", "C", "DE"],
    "separator": "a\u2028b\x85c",
    "weather": json.dumps(CALLS),
    "markup": '<img src=x onerror="document.title=1"> is **markup**',
    "greeting": "Hello there, how are you?",
}
POISON = " poison"  # a prompt with it fails


def ask(cue):
    return [{"role": "user", "content": f"Say {cue}"}]
