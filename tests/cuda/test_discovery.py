"""Why there is no device, and when that deserves a warning."""

import re
import subprocess
import sys

import pytest

from llmsrv.backend import BackendError, RunnerOptions
from llmsrv.backend.testing.synthetic import transformer
from llmsrv_cupy import CupyBackend
from tests.cuda.emulated import CudaRuntimeError, EmulatedCupy

pytestmark = pytest.mark.cuda


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the root of a machine with these PCI devices."""
    monkeypatch.setenv("PATH", str(tmp_path))
    for family in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{family}_VISIBLE_DEVICES", raising=False)

    def make(*devices):
        for number, (vendor, kind) in enumerate(devices):
            folder = tmp_path / f"sys/bus/pci/devices/0000:0{number}:00.0"
            folder.mkdir(parents=True)
            (folder / "vendor").write_text(f"{vendor}\n")
            (folder / "class").write_text(f"{kind}\n")
        return tmp_path

    return make


NVIDIA, AMD, AMD_AUDIO = ("0x10de", "0x030200"), ("0x1002", "0x030000"), ("0x1002", "0x040300")


def failing(error):
    def call():
        raise error

    return call


def test_constructing_the_backend_does_not_import_cupy():
    code = "import sys, llmsrv_cupy; llmsrv_cupy.CupyBackend(); sys.exit('cupy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("devices", "extra", "warns"),
    [([], "cuda", False), ([AMD_AUDIO], "cuda", False), ([AMD], "rocm", True), ([AMD, NVIDIA], "cuda", True)],
)
def test_without_cupy(machine, monkeypatch, devices, extra, warns):
    monkeypatch.setitem(sys.modules, "cupy", None)
    backend = CupyBackend(root=machine(*devices))
    assert (backend.devices(), backend.unused_hardware) == ([], warns)
    assert re.fullmatch(f"CuPy is not installed; run `pip install 'cupy-{extra}[^ ]+'`", backend.problem)
    with pytest.raises(BackendError, match="CuPy is not installed"):
        backend.compile(transformer(), RunnerOptions(4))


def test_a_broken_cupy_gives_its_cause(machine, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('\\n====\\nadvice') from OSError('libamdhip64.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert "(libamdhip64.so is missing); uninstall" in CupyBackend(root=machine(AMD)).problem


@pytest.mark.parametrize(("status", "words"), [(35, "install NVIDIA's driver"), (100, "sees no GPU")])
def test_without_a_driver_or_a_device(machine, status, words):
    cupy = EmulatedCupy()
    cupy.cuda.runtime.getDeviceCount = failing(CudaRuntimeError(status))
    backend = CupyBackend(cupy, machine(NVIDIA))
    assert words in backend.problem and backend.unused_hardware


def test_without_the_compiler(machine):
    cupy = EmulatedCupy()
    cupy.cuda.nvrtc.getVersion = failing(RuntimeError("libnvrtc.so.13 was not found"))
    assert "(libnvrtc.so.13 was not found); run `pip install" in CupyBackend(cupy, machine(NVIDIA)).problem


def test_gpus_hidden_on_purpose_draw_no_warning(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backend = CupyBackend(EmulatedCupy(0), machine(NVIDIA))
    assert (backend.problem, backend.unused_hardware) == ("CUDA_VISIBLE_DEVICES hides every GPU; unset it", False)


def test_a_gpu_that_works_is_no_problem(machine):
    backend = CupyBackend(EmulatedCupy(), machine(NVIDIA))
    assert (backend.problem, backend.unused_hardware, backend.priority) == (None, False, 10)


def test_a_gpu_that_cannot_be_opened_is_listed_with_no_memory():
    cupy = EmulatedCupy()
    cupy.cuda.runtime.memGetInfo = failing(CudaRuntimeError(46))
    [device] = cupy.backend().devices()
    assert device.free_bytes == 0 and "cannot be opened (status 46)" in device.description


@pytest.mark.parametrize(
    ("architecture", "set_aside", "asks_the_system", "is_shared"),
    [("sm_121", 0, True, True), ("gfx1151", 512 << 20, False, True), ("gfx1151", 2 << 30, False, False)],
)
def test_unified_memory_is_counted_once(machine, monkeypatch, architecture, set_aside, asks_the_system, is_shared):
    cupy, root = EmulatedCupy(architecture=architecture, memory=2 << 30), machine(AMD)
    (root / "sys/bus/pci/devices/0000:00:00.0/mem_info_vram_total").write_text(f"{set_aside}\n")
    facts = cupy.cuda.runtime.getDeviceProperties(0)
    cupy.cuda.runtime.getDeviceProperties = lambda number: facts | {"integrated": 1}
    monkeypatch.setattr("llmsrv_cupy.discovery.host_memory", lambda root: (128 << 30, 100 << 30))
    [device] = (backend := CupyBackend(cupy, root)).devices()
    assert device.free_bytes + backend.reserved_bytes == (100 if asks_the_system else 2) << 30
    assert device.shares_host_memory == is_shared
