"""Real servers that share a weight cache."""

import os

import pytest

from tests.server.running import bits, serve
from tests.tiny import write_gguf


@pytest.mark.slow
def test_servers_share_a_pack_and_outlive_its_cutting_and_the_models(tmp_path):
    model, flags = write_gguf(tmp_path / "m.gguf"), ("--mmap", "--weight-cache-path", tmp_path)
    with serve(model, *flags) as first, serve(model, *flags) as second:
        assert "packing" in first.log and "packing" not in second.log
        expected = bits(first.complete("one", 20))
        os.truncate(*tmp_path.glob("*/*.pack"), 0)
        for server in (first, second):
            assert bits(server.complete("one", 20)) == expected and "has been packed again" in server.log
        os.truncate(model, 0)
        assert bits(first.complete("one", 20)) == expected
        os.truncate(*tmp_path.glob("*/*.pack"), 0)
        message = first.refusal("/completion", 500, prompt="one")
        assert "m.gguf has changed" in message and "Error" not in message
