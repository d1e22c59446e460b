import anthropic
import openai
import pytest

from tests.server.running import serve
from tests.tiny import smol_folder, write_gguf


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "tiny.gguf", context=2048)


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """Random weights: for what does not depend on what the model says."""
    with serve(tiny_model, "-np", 4, "--metrics", "--embeddings", "--pooling", "mean", "-a", "tiny,other") as server:
        yield server


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """The real SmolLM2."""
    flags = "-c", 4096, "-np", 4, "-t", -1, "--temp", 0, "--embeddings", "--pooling", "mean"
    with serve(smol_folder(), *flags, "--slot-save-path", tmp_path_factory.mktemp("slots")) as server:
        yield server


@pytest.fixture
def openai_sdk(smol):
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_sdk(smol):
    with anthropic.Anthropic(base_url=smol.url, api_key="any", max_retries=0) as client:
        yield client
