"""What stops the server from starting is one line and a non-zero exit."""

import socket
import subprocess

import pytest

from llmsrv.runtime.placement.sizing import pool_pages
from llmsrv.system.errors import StartupError
from tests.server.running import COMMAND, environment
from tests.tiny import write_gguf


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "tiny.gguf")


def refusal(*flags):
    words = [*COMMAND, "--port", "0", "-lv", "2", *map(str, flags)]
    ended = subprocess.run(words, capture_output=True, text=True, timeout=120, env=environment())
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    return line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-c", 2**30], "use -c"),
        (["--backend", "abacus"], "no backend named"),
        (["--slot-save-path", "/no/such"], "not a folder"),
        (["--chat-template", "vicuna-orca"], "chatml"),
        (["--chat-template", "{% if %}"], "does not compile"),
        (["--grammar", "root ::= missing"], "missing"),
        (["--top-p", 2], "top_p"),
        (["--pooling", "RANK"], "leave out --pooling rank"),
        (["--ssl-key-file", __file__, "--ssl-cert-file", __file__], "PEM"),
        (["--log-file", "/no/such/log"], "--log-file"),
    ],
)
def test_bad_flags(model, flags, said):
    assert said in refusal("-m", model, *flags)


def test_a_cut_model(model, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:-1000])
    assert "cut.gguf" in refusal("-m", tmp_path / "cut.gguf")
    assert "use -hf" in refusal("-m", "owner/repo")


def test_a_port_in_use(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "the port is in use" in refusal("-m", model, "--port", taken.getsockname()[1])


def test_the_pool_fits_memory():
    def tokens(free_mib, asked=0):
        sizes = {"cell_bytes": 1 << 16, "weight_bytes": 1000 << 20, "free_bytes": free_mib << 20}
        return 16 * pool_pages(asked=asked, context=8192, slots=64, **sizes)

    assert (tokens(100_000), tokens(2088), tokens(2088, asked=300)) == (65536, 8192, 304)
    with pytest.raises(StartupError, match="smaller model"):
        tokens(1070)
