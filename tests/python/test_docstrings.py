"""Every public name has a complete Google-style docstring, whose examples run as doctests.

The reference is generated from these docstrings. In an example, `torch` and `ag` are imported.
"""

import doctest
import inspect
import re
from inspect import signature

import pytest
import torch

import AttentionGrid
from public_names import public_members, public_names

each_name = pytest.mark.parametrize("name", public_names())


def sections(text):
    """The indented body under each heading, such as "Args"."""
    return dict(re.findall(r"^(\w[\w ]*):\n((?:(?: {4}.*)?(?:\n|\Z))+)", text, re.M))


def gaps(value, needs_example=True, is_property=False):
    """What the docstring of a function, or of a class and its constructor, lacks."""
    text = inspect.cleandoc(value.__doc__ or "")
    if not text:
        return ["no docstring"]
    found, parts = [], sections(text)
    is_class = inspect.isclass(value)
    parameters = signature(value.__init__ if is_class else value).parameters
    if is_class and not getattr(value.__init__, "__module__", "").startswith("AttentionGrid"):
        parameters = {}
    if is_class and hasattr(value, "_fields"):
        parameters = value._fields
    wanted = [x for x in parameters if x not in ("self", "cls") and not x.startswith("_")]
    listed = parts.get("Args", "") + (parts.get("Attributes", "") if is_class else "")
    documented = re.findall(r"^ {4}\*{0,2}(\w+)(?: \(.*?\))?:\s+\S", listed, re.M)
    found += [f"{x} is not under Args" for x in wanted if x not in documented]
    if not is_class and not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        found += [f"{x} is not a parameter" for x in documented if x not in wanted]
    returns = not is_class and signature(value).return_annotation not in (None, "None")
    if returns and not is_property and not {"Returns", "Yields"} & parts.keys():
        found.append("no Returns section")
    examples = doctest.DocTestParser().get_examples(parts.get("Examples", ""))
    if needs_example and not any(x.want for x in examples):
        found.append("no Examples section with a printed result")
    return found


def failures(value, name):
    """The report of doctest, which is empty if each example prints what it shows."""
    text = inspect.cleandoc(value.__doc__ or "")
    globs = {"torch": torch, "ag": AttentionGrid}
    test = doctest.DocTestParser().get_doctest(text, globs, name, None, None)
    report = []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    return "".join(report)


def members(value):
    return public_members(value) if inspect.isclass(value) else {}


@each_name
def test_the_docstring_is_complete(name):
    value = public_names()[name]
    found = gaps(value)
    for member, function in members(value).items():
        is_property = isinstance(inspect.getattr_static(value, member), property)
        lacks = gaps(function, needs_example=False, is_property=is_property)
        found += [f"{function.__qualname__}: {x}" for x in lacks]
    assert not found, "\n".join(found)


@each_name
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = public_names()[name]
    report = "".join(failures(x, name) for x in (value, *members(value).values()))
    assert not report, report


def test_gaps_and_wrong_examples_are_found():
    def double(x, factor=2) -> int:
        """Multiplies.

        Args:
            x: A number.
            y: Another.

        Examples:
            >>> 1 + 1
            3
        """

    assert gaps(double) == [
        "factor is not under Args",
        "y is not a parameter",
        "no Returns section",
    ]
    assert "Got:\n    2" in failures(double, "double")
