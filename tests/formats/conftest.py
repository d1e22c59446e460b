import pytest
from huggingface_hub import constants

from tests.formats.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub at HF_ENDPOINT, an empty cache at HF_HUB_CACHE, and no token."""
    server = MockHub()
    for name in ("LLAMA_CACHE", "MODEL_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    for name, value in {
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_STORED_TOKENS_PATH": str(tmp_path / "stored_tokens"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.stop()


@pytest.fixture
def other_hub():
    server = MockHub()
    yield server
    server.stop()
