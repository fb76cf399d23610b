"""The README and the docs, read as blocks of code, spans of code and links."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PATHS = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@dataclass(frozen=True)
class Block:
    language: str  # "formula" for an indented block.
    text: str
    line: int  # Of the first line of `text`, from 0.


class Page:
    def __init__(self, path):
        self.path = path
        self.blocks, self.spans, self.links, self.anchors = [], [], [], set()
        text = path.read_text("utf-8")
        self.names = re.findall(r"^::: (\S+)", text, re.M)  # Those whose docstrings it shows.
        tokens = MarkdownIt().enable("table").parse(text)
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type == "fence":
                self.blocks.append(Block(token.info, token.content, token.map[0] + 1))
            elif token.type == "code_block":
                self.blocks.append(Block("formula", token.content, token.map[0]))
            elif token.type == "inline" and before.type == "heading_open":
                self._add_anchor("".join(child.content for child in token.children))
            for part in (token, *(token.children or ())):
                if part.type == "code_inline":
                    self.spans.append(part.content)
                elif part.type in ("html_block", "html_inline"):
                    self.links += re.findall(r'(?:href|src)="([^"]*)"', part.content)
                self.links += [part.attrs[name] for name in ("href", "src") if name in part.attrs]

    def _add_anchor(self, heading):
        """By GitHub's rule."""
        anchor = stem = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in self.anchors:
            repeats += 1
            anchor = f"{stem}-{repeats}"
        self.anchors.add(anchor)

    def has_anchor(self, anchor):
        """For a heading, a name of the reference, or a member of one, which `make docs` checks."""
        return anchor in self.anchors or bool({anchor, anchor.rpartition(".")[0]} & {*self.names})

    def code(self, language):
        return [block.text for block in self.blocks if block.language == language]

    def script(self):
        """The Python blocks as one program, each on the lines that it has on the page."""
        lines = []
        for block in self.blocks:
            if block.language == "python":
                lines += [""] * (block.line - len(lines)) + block.text.splitlines()
        return "".join(f"{line}\n" for line in lines)


@cache
def read(path):
    return Page(path)
