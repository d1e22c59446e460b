"""Sets up the process that the tests run in."""

import gc
import importlib
from collections import Counter

import pytest

from llmsrv.system import folders

_FEW_TESTS = 16

# OpenBLAS's threads spin between the reference's small products, on the core that another worker needs. It reads this
# once, as it loads, so the servers that tests start still get a user's environment.
with pytest.MonkeyPatch.context() as _patch:
    _patch.setenv("OPENBLAS_NUM_THREADS", "1")
    importlib.import_module("numpy")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector the SDKs and the tests themselves, which take it half a second to walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Orders the files for `make test`, so that its processes end together.

    xdist would leave the files of fewest tests for last, and those have the longest tests: searches and whole servers.
    """
    if not config.getoption("loadscopereorder", True):
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (counts[item.path] > _FEW_TESTS, -counts[item.path], item.path))


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """Keeps all tests, and the servers that they start, out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(folders.VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield
