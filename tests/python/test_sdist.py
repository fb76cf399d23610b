"""What goes into a source release. `make test-install` tests the rest of packaging."""

import email
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from scikit_build_core.build import build_sdist

import AttentionGrid

ROOT = Path(__file__).parents[2]
STRAYS = ["my_text.txt", ".env", "data/a.csv", "build/a.o", "python/AttentionGrid/_native.old.so"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the list of tracked files")
def test_the_sdist_holds_the_tracked_files_and_the_metadata(tmp_path, monkeypatch):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    monkeypatch.chdir(tmp_path)
    for name in tracked + STRAYS:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / (name if name in tracked else "LICENSE"), name)

    with tarfile.open(Path("dist") / build_sdist("dist")) as sdist:
        members = {member.name.partition("/")[2]: member for member in sdist}
        metadata = email.message_from_string(sdist.extractfile(members["PKG-INFO"]).read().decode())
    assert set(members) == {*tracked, "PKG-INFO"}
    assert metadata["Version"] == AttentionGrid.__version__
    assert metadata["License-File"] == "LICENSE"
    assert metadata.get_payload().startswith("# AttentionGrid")
