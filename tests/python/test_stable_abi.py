"""The bindings keep to Python's stable ABI, which a build for Python 3.11 does not enforce."""

import re
import subprocess
import sysconfig
from pathlib import Path

BINDINGS = Path(__file__).parents[2] / "bindings"
C_API = re.compile(r"\b(?:_?Py(?!Torch)[A-Z_]|PY_|ob_|tp_)\w*")
STABLE_SINCE_3_12 = {
    "PY_VECTORCALL_ARGUMENTS_OFFSET",
    "PyObject_Vectorcall",
    "PyObject_VectorcallMethod",
    "PyVectorcall_NARGS",
}


def test_the_bindings_use_only_names_of_the_limited_api():
    flags = ["-E", "-dD", "-xc++", "-DPy_LIMITED_API=0x030B0000"]
    header = Path(sysconfig.get_path("include"), "Python.h")
    text = subprocess.check_output(["c++", *flags, header], text=True)
    # The body of a macro may name what the limited API lacks.
    declared = set(C_API.findall(re.sub(r"(#define \w+).*", r"\1", text)))
    assert "PyTuple_GetItem" in declared
    assert "PyTuple_GET_ITEM" not in declared

    sources = [*BINDINGS.rglob("*.cpp"), *BINDINGS.rglob("*.h")]
    used = {name for path in sources for name in C_API.findall(path.read_text())}
    assert "PyObject" in used
    assert used - declared - STABLE_SINCE_3_12 == set()
