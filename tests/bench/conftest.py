import json
from types import SimpleNamespace

import pytest

from llmsrv.cli.commands.bench import main


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("LLAMA_API_KEY", raising=False)


@pytest.fixture
def bench(tmp_path, capsys):
    """Runs the command in this process. `figures` are those of its first run."""

    def run(*flags):
        file = tmp_path / "results.json"
        file.unlink(missing_ok=True)
        status = main(["--json", str(file), *map(str, flags)])
        document, (out, err) = json.loads(file.read_text()) if file.exists() else None, capsys.readouterr()
        results = document["results"] if document else []
        figures = results[0]["rounds"][0] if results else None
        return SimpleNamespace(status=status, out=out, err=err, document=document, results=results, figures=figures)

    return run
