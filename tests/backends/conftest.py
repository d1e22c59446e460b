import pytest

from llmsrv.graph.backend import backend_names, load_backend
from llmsrv_cpu import CpuBackend, _native

OTHERS = [name for name in backend_names() if name not in ("cpu", "reference")]


@pytest.fixture(params=_native.instruction_sets())
def cpu(request):
    """The CPU backend, forced to each instruction set that this machine has."""
    return CpuBackend(request.param)


@pytest.fixture(params=[*(f"cpu-{name}" for name in _native.instruction_sets()), *OTHERS])
def backend(request):
    """Every installed backend that must agree with the reference."""
    name, _, instruction_set = request.param.partition("-")
    found = CpuBackend(instruction_set) if name == "cpu" else load_backend(request.param)
    if not found.devices():
        pytest.skip(f"{name} has no device here")
    return found
