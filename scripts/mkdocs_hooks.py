"""Lets the site use the pages as they are written for the repository."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README as the home page, and the changelog."""
    for source, page in [("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")]:
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Unescapes `\\|` in code spans, which GitHub's tables need and MkDocs would print."""
    return re.sub(r"`[^`\n]+`", lambda span: span[0].replace("\\|", "|"), markdown)
