import re
import subprocess
import sys
from pathlib import Path

import pytest

EXPECTED = {
    "chat.py": "Rome",
    "exact_under_load.py": "under load: True",
    "save_and_restore.py": r"reused 2\d\d tokens",
    "tools.py": r"weather\((Oslo|Lima)\)",
}


# tests/agents/test_clients.py runs the other.
EXAMPLES = sorted(path for path in (Path(__file__).parents[2] / "examples").glob("*.py") if path.name != "rag.py")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_it_runs(smol, example):
    output = subprocess.run([sys.executable, example, smol.url], capture_output=True, text=True, check=True).stdout
    assert re.search(EXPECTED[example.name], output), output
