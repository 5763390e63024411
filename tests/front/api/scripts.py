"""What the fake shard says when a prompt holds each cue. A list is spelt piece by piece."""

EMOJI = "🫠"
SCRIPTS = {
    "emoji": ["ð", "Ł", "«", "ł"],  # its four bytes, as a byte-level vocabulary spells them
    "alphabet": ["AB", "C", "DE", "F", "G"],
    "partial": ["AB", "C", "DE"],
    "separator": "a\u2028b\x85c",
    "document": (
        '# Title\n\nSome **bold** text, and <img src=x onerror="document.title=1">.\n\n'
        f"```python\nprint({'1 + ' * 20}1 < 2)\n```\n\n| a | b |\n|--:|---|\n| 1 | 2 |\n\n"
        "[run](javascript:void(0)) ![a chart](http://127.0.0.1/chart.png)"
    ),
    "greeting": "Hello there, how are you?",
    "doomed": "It was poison all along",  # fails once it has begun
}
POISON = " poison"  # a prompt with it fails


def ask(cue):
    return [{"role": "user", "content": f"Say {cue}"}]
