"""Fails if a C++ file includes one from a layer above its own, or from one beside it.

Usage: check_includes.py [ROOT]
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. The folders of one line do not include each other.
LAYERS = [
    ["include"],
    ["src/core"],
    ["src/plan"],
    ["src/problem"],
    ["src/backend"],
    ["src/backend/cpu", "src/backend/cuda", "src/backend/no_cuda"],
    ["src/backend/portable"],
    ["src/ops"],
    ["bindings"],
]
HEIGHTS = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def layer_of(path: Path) -> str | None:
    """The nearest folder around `path` that is a layer."""
    return next((str(folder) for folder in path.parents if str(folder) in HEIGHTS), None)


def may_include(layer: str, other: str | None) -> bool:
    if other is None:
        return False
    # Only the back ends see each other's insides. All else goes through backend/backend.h.
    if other.startswith("src/backend/") and not layer.startswith("src/backend/"):
        return False
    return other == layer or HEIGHTS[other] < HEIGHTS[layer]


def faults(root: Path) -> Iterator[str]:
    folders = [root / name for name in ("include", "src", "bindings")]
    files = (file for folder in folders for file in sorted(folder.rglob("*")))
    for file in (file for file in files if file.suffix in {".h", ".cpp", ".cu"}):
        name = file.relative_to(root)
        layer = layer_of(name)
        if layer is None:
            yield f"{name}: lies in no layer"
            continue
        for number, line in enumerate(file.read_text().splitlines(), 1):
            if match := INCLUDE.match(line):
                places = ((folder / match[1]).resolve() for folder in [file.parent, *folders])
                found = next(
                    (place for place in places if place.is_relative_to(root) and place.is_file()),
                    None,
                )
                if found and not may_include(layer, layer_of(found.relative_to(root))):
                    yield f"{name}:{number}: {layer} may not include {found.relative_to(root)}"


if __name__ == "__main__":
    tree = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]
    sys.exit("\n".join(faults(tree.resolve())) or 0)
