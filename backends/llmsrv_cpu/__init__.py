"""llmsrv's CPU backend: SIMD kernels in C++, chosen at run time."""

from llmsrv_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
