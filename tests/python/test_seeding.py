import importlib

from hypothesis import given, settings
from hypothesis import strategies as st


def draws():
    seen = []

    @settings(max_examples=300)
    @given(st.integers(0, 10**6))
    def record(number):
        seen.append(number)

    record()
    return seen


def test_property_tests_draw_the_same_cases_whatever_is_imported(tmp_path, monkeypatch):
    before = draws()
    (tmp_path / "literals.py").write_text(f"NUMBERS = {list(range(700_001, 700_400))}\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("literals")
    assert draws() == before
