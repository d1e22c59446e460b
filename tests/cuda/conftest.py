import pytest

from llmsrv_cupy import CupyBackend
from tests.cuda.emulated import emulated_backend

_REAL = ["real"] if CupyBackend().devices() else []


def _backend(label):
    return CupyBackend() if label == "real" else emulated_backend(architecture=label)


def _params(*architectures):
    return [*(pytest.param(name, marks=pytest.mark.cuda) for name in architectures), *_REAL]


@pytest.fixture(params=_params("sm_80"))
def gpu(request):
    """The emulator, and a real GPU wherever there is one."""
    return _backend(request.param)


@pytest.fixture(params=_params("sm_80", "gfx90a"))
def any_gpu(request):
    """The same, with tensor cores and without."""
    return _backend(request.param)
