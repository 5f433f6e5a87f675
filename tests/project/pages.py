"""Reads the blocks of the manual's pages."""

import re
import shlex
from dataclasses import dataclass

from tests.project.test_installing import ROOT

DOCS = ROOT / "docs"
GUIDES = [DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*.md"))]
REFERENCE = sorted(DOCS.glob("reference/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md")), ROOT / "examples/README.md"]

_BLOCK = re.compile(
    r"^(<!-- not run.*\n)?```(yaml|sh|python)\n((?s:.*?))^```\n(?:\n```text\n((?s:.*?))^```)?",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    runs: bool
    kind: str
    text: str
    output: str

    @property
    def file(self):
        return (found := re.match(r"# (\w+\.(yaml|py))\b", self.text)) and found[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.kind == "sh" else ()
        words = (shlex.split(line, comments=True) for line in lines)
        return [each[1:] for each in words if each[:1] == ["shardmill"]]


def blocks_of(page, *kinds):
    found = (Block(not skip, *rest) for skip, *rest in _BLOCK.findall(page.read_text()))
    return [each for each in found if each.kind in kinds or not kinds]


def name_of(page):
    return str(page.relative_to(ROOT))
