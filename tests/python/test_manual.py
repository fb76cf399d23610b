"""Everything in the README and the docs that a machine can check.

| Block | Check |
|---|---|
| python | Those of a page run in order, as one script |
| cpp, cmake | Each cpp block is a whole program, which the page's cmake blocks link |
| sh | See manual_commands.py |
| text | A public function's signature, or lines that the page's other blocks print |
| indented | A formula, which must not be code |
"""

import ast
import inspect
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import AttentionGrid
import manual_commands
from manual import PATHS, ROOT, Page, read
from manual_programs import run_cpp, run_python
from public_names import public_names

each_page = pytest.mark.parametrize("path", PATHS, ids=lambda x: str(x.relative_to(ROOT)))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(AttentionGrid.__file__).parents[1]), os.pathsep)
    monkeypatch.chdir(tmp_path)


def public(call):
    """What `call`, such as "window(left, right=0)", names, if that is ours."""
    name = re.match(r"(\w*)\(", call)
    homes = (AttentionGrid, AttentionGrid.patterns, AttentionGrid.utils)
    return next((getattr(x, name[1]) for x in homes if name and hasattr(x, name[1])), None)


def check_signature(text):
    namespace = {}
    exec(f"def {text.strip()}: pass", {}, namespace)
    written, real = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (*namespace.values(), public(text))
    )
    assert written == real


def check_blocks(page):
    languages = {block.language for block in page.blocks}
    unknown = languages - {"python", "cpp", "cmake", "sh", "text", "formula"}
    assert not unknown, f"no check for blocks marked {unknown}"
    printed = ""
    if "python" in languages:
        script = Path(f"{page.path.stem}_page.py").resolve()
        script.write_text(page.script())
        printed += run_python(script)
    if languages & {"cpp", "cmake"}:
        printed += run_cpp(page.code("cpp") or ["int main() {}"], page.code("cmake"))
    for words in manual_commands.commands("".join(page.code("sh"))):
        printed += manual_commands.run_or_check(words)
    for text in page.code("text"):
        if public(text):
            check_signature(text)
        else:
            assert text in printed, "a text block is neither a signature nor printed"
    for text in page.code("formula"):
        assert not manual_commands.is_command(text), "a command must be in an sh block"
        with pytest.raises(SyntaxError):
            ast.parse(text)


def check_spans(page):
    for span in page.spans:
        if manual_commands.is_command(span):
            for words in manual_commands.commands(span):
                manual_commands.check(words)
        elif re.fullmatch(
            r"(bindings|docs|examples|include|python|scripts|src|tests)/[\w./]*", span
        ):
            assert (ROOT / span).exists(), span


def check_links(page):
    for link in page.links:
        url = urlsplit(link)
        if not url.scheme:
            target = page.path.parent / url.path if url.path else page.path
            assert target.exists(), link
            assert not url.fragment or read(target).has_anchor(url.fragment), link


@each_page
def test_blocks_run(path):
    check_blocks(read(path))


@each_page
def test_commands_and_paths_in_sentences_exist(path):
    check_spans(read(path))


@each_page
def test_links_resolve(path):
    check_links(read(path))


def test_the_readme_links_every_page():
    linked = {ROOT / urlsplit(link).path for link in read(ROOT / "README.md").links}
    assert set(PATHS) - linked == {ROOT / "README.md"}


def test_a_new_pattern_takes_under_fifty_lines_with_its_test():
    mechanism, test, *_ = read(ROOT / "docs/new_pattern.md").code("python")
    assert len((mechanism + test).splitlines()) < 50


def test_the_reference_has_each_public_name_once():
    assert sorted(name for path in PATHS for name in read(path).names) == sorted(public_names())


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (check_blocks, "```python\nx = 1\n```\n```python\nassert x == 2\n```"),
        (check_blocks, "```python\nraise SystemExit(3)\n```"),
        (check_blocks, "```\nunmarked\n```"),
        (check_blocks, "```text\nnever printed\n```"),
        (check_blocks, "```text\nwindow(left, right=1)\n```"),
        (check_blocks, "    import AttentionGrid"),
        (check_blocks, "```sh\nfalse\n```"),
        (check_blocks, "```sh\nmake test && make nothing\n```"),
        (check_blocks, "```sh\npip install attentiongrid\n```"),
        (check_blocks, "```sh\npip install '.[nothing]'\n```"),
        (check_blocks, "```sh\nATTENTIONGRID_NOTHING=1 attentiongrid info\n```"),
        (check_blocks, "```sh\nattentiongrid bench --mechanism nothing\n```"),
        (check_spans, "`python examples/compare_attention.py text --nothing`"),
        (check_spans, "`src/nothing.h`"),
        (check_links, "[a](nothing.md)"),
        (check_links, "# A b\n[a](#a-b) [b](#b)"),
        (check_links, '<img src="nothing.png">'),
    ],
)
def test_a_mistake_is_found(check, text, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        check(Page(tmp_path / "page.md"))
