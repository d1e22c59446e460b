"""Reads how much memory a process has resident, by default this one. Linux only."""

import re
from pathlib import Path


def _status_bytes(pid: int | str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def resident_bytes(pid: int | str = "self") -> int:
    return _status_bytes(pid, "VmRSS")


def peak_bytes(pid: int | str = "self") -> int:
    return _status_bytes(pid, "VmHWM")
