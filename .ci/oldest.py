"""Prints the dependencies and one extra of pyproject.toml, each pinned to its lower bound.

A resolver that is only asked for the lowest versions passes over one that cannot be installed.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
# An extra may raise the bound of a dependency, so it comes last.
pins = {
    re.split(r"[^\w.-]", requirement)[0]: requirement.replace(">=", "==")
    for requirement in project["dependencies"] + project["optional-dependencies"][sys.argv[1]]
}
print(*pins.values(), sep="\n")
