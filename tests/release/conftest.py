import json
import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest

HERE = Path(__file__).parent
collect_ignore = [path.parent.name for path in HERE.glob("*/commands.json")]


@pytest.fixture(scope="session")
def record():
    return types.SimpleNamespace(**runpy.run_path(str(HERE / "record.py")))


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Works in a copy of a release's folder, and gives the original and its commands."""

    def open_copy(release):
        monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / "copy"))
        monkeypatch.setattr(sys, "path", list(sys.path))
        return HERE / release, json.loads(Path("commands.json").read_text())

    return open_copy
