import os
import sys

import pytest

from tests.tiny import write_gguf


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "tiny.gguf", layers=6, context=2048, weight_type="Q8_0")


@pytest.fixture(scope="module")
def network():
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("only root on Linux can make the network namespaces that keep Ray in")
    from tests.cluster.network import Network

    with Network() as made:
        yield made


@pytest.fixture
def machines(network):
    """The network, with nothing running on it."""
    yield network
    network.stop_all()
