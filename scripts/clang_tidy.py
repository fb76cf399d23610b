"""Runs clang-tidy once on each of our sources in a CMake build's compile commands."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [ROOT / name for name in ("bindings", "examples", "src", "tests")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--binary", default="clang-tidy")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()

    # A kernel source has one command for each instruction set, and clang-tidy would run them all.
    commands = {
        command["file"]: command
        for command in json.loads((arguments.build / "compile_commands.json").read_text())
        if any(Path(command["file"]).resolve().is_relative_to(folder) for folder in FOLDERS)
    }
    for command in commands.values():  # clang refuses this flag of g++.
        command["command"] = command["command"].replace(" -fsched-pressure", "")
    database = arguments.build / "once" / "compile_commands.json"
    database.parent.mkdir(exist_ok=True)
    database.write_text(json.dumps(list(commands.values())))

    def passes(source: str) -> bool:
        command = [arguments.binary, "--quiet", "-p", database.parent, source]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = sum(pool.map(passes, commands))
    print(f"clang-tidy: {passed} of {len(commands)} sources are clean")
    return 0 if commands and passed == len(commands) else 1


if __name__ == "__main__":
    sys.exit(main())
