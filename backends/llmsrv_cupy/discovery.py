"""Finds CuPy and its devices, or says why there are none."""

import importlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from llmsrv.backend import Device
from llmsrv.system.extras import install_command
from llmsrv.system.limits import host_memory
from llmsrv_cupy.device import Card, card_memory, compiler_version, list_cards

_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_GPU_CLASSES = ("0x03", "0x12")  # display controllers and accelerators
_HIDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_DEVICE = 100  # the same status in CUDA and HIP


class Found(NamedTuple):
    cupy: ModuleType
    cards: list[Card]
    compiler: str


def discover(cupy: ModuleType | None, root: Path) -> Found | str:
    """Finds what there is to run on, or gives the reason that there is nothing, with its fix."""
    if cupy is None:
        try:
            cupy = importlib.import_module("cupy")
        except ImportError as error:
            install = _install_command(visible_vendor(root) == "AMD")
            if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
                return f"CuPy is not installed; run {install}"
            return f"CuPy cannot be loaded ({_gist(error)}); uninstall every cupy package, then run {install}"
    runtime = cupy.cuda.runtime
    try:
        cards = list_cards(cupy)
    except runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            driver = "ROCm 7 and its driver" if runtime.is_hip else "NVIDIA's driver (580 or newer for CUDA 13)"
            return f"the GPU driver is missing or does not work ({_gist(error)}); install {driver}"
        cards = []
    if not cards:
        if variable := hiding_variable():
            return f"{variable} hides every GPU; unset it"
        return "the driver sees no GPU; in a container, start it with access to one"
    try:
        return Found(cupy, cards, compiler_version(cupy))
    except (RuntimeError, OSError, ImportError) as error:
        return f"the run-time compiler cannot be loaded ({_gist(error)}); run {_install_command(runtime.is_hip)}"


def describe(cupy: ModuleType, card: Card, root: Path) -> Device:
    """Gives a card's memory.

    Where that is the host's, NVIDIA's driver counts the page cache as taken, so the system is asked. AMD's driver
    knows better what an integrated GPU may have, which is often a share that the system never sees.
    """
    description = f"{card.model}, {card.architecture}"
    try:
        total, free = card_memory(cupy, card)
    except RuntimeError as error:  # too full for a context, or held by another process
        return Device(card.name, f"{description}; cannot be opened ({error})", 0, 0)
    if not card.is_integrated:
        return Device(card.name, description, total, free)
    if not cupy.cuda.runtime.is_hip:
        return Device(card.name, description, *host_memory(root), shares_host_memory=True)
    return Device(card.name, description, total, free, shares_host_memory=not _has_memory_set_aside(root, total))


def _has_memory_set_aside(root: Path, total: int) -> bool:
    """Says whether the firmware has taken all of an AMD GPU's memory from the system's."""
    for path in (root / "sys/bus/pci/devices").glob("*/mem_info_vram_total"):
        with suppress(OSError, ValueError):
            if int(path.read_text()) >= total:
                return True
    return False


def visible_vendor(root: Path) -> str | None:
    """Names the maker of a GPU that shows without a driver library. NVIDIA comes first, as AMD's is often built in."""
    found = set()
    for folder in (root / "sys/bus/pci/devices").glob("*"):
        try:
            if (folder / "class").read_text().startswith(_GPU_CLASSES):
                found.add(_VENDORS.get((folder / "vendor").read_text().strip()))
        except OSError:
            continue
    if "NVIDIA" in found or (root / "dev/nvidiactl").exists() or shutil.which("nvidia-smi"):
        return "NVIDIA"
    return "AMD" if "AMD" in found or (root / "dev/kfd").exists() else None


def hiding_variable() -> str | None:
    """Names the variable by which the user has turned GPUs off, if any."""
    return next((name for name in _HIDING_VARIABLES if os.environ.get(name) in ("", "-1")), None)


def _install_command(amd: bool) -> str:
    return f"`{install_command('rocm' if amd else 'cuda')}`"


def _gist(error: BaseException) -> str:
    """Takes the cause of a failed import out of the page of advice that CuPy wraps it in."""
    return str(error.__cause__ or error).strip().partition("\n")[0]
