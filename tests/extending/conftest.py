import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes mine.py into the working folder, as a user would, and forgets it afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        imports = "import numpy as np, torch\nfrom vitscale import api, losses\n"
        (tmp_path / "mine.py").write_text(imports + textwrap.dedent(text))
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("mine", None)
