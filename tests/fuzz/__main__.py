"""Coverage-guided fuzzing of one parser. It needs `pip install atheris`.

    python -m tests.fuzz notations --seconds 600

The corpus grows in .tools/fuzz/. An input that fails lands in tests/fuzz/kept/, where `make test`
replays it.
"""

import argparse
import random
import sys
from pathlib import Path

import atheris

from tests.fuzz.targets import KEPT, NAMES, load


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=NAMES)
    parser.add_argument("--seconds", type=int, default=300)
    args = parser.parse_args()
    with atheris.instrument_imports(include=["tgi_py"]):
        target = load(args.target)
        corpus, kept = KEPT.parents[2] / ".tools/fuzz" / args.target, KEPT / args.target
        for folder in (corpus, kept):
            folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(target.seeds()):
            Path(corpus, f"seed-{index}").write_bytes(seed)
            target.check(seed)  # what it imports late is instrumented too

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.3:
            return atheris.Mutate(data, max_size)
        return target.mutate(data, rng)[:max_size]

    flags = [f"-max_total_time={args.seconds}", "-timeout=30", "-max_len=8192", "-len_control=0"]
    flags += ["-rss_limit_mb=2048", f"-artifact_prefix={kept}/", "-print_final_stats=1"]
    atheris.Setup(
        [sys.argv[0], *flags, str(corpus), str(kept)], target.check, custom_mutator=mutate
    )
    atheris.Fuzz()


main()
