"""Prints the oldest release of each dependency that pyproject.toml admits: `make test-lowest`."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def lowest_pins():
    """Each requirement of the package and of its users' extras, as `name==lower bound`."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    pins = []
    for requirement in (each for group in (project["dependencies"], *extras) for each in group):
        match = re.fullmatch(r"([\w-]+)>=([\d.]+)(?:,<[\d.]+)?(;.*)?", requirement)
        assert match, f"{requirement} has no lower bound"
        pins.append(f"{match[1]}=={match[2]}{match[3] or ''}")
    return pins


if __name__ == "__main__":
    print("\n".join(lowest_pins()))
