"""llmsrv's backend for NVIDIA and AMD GPUs: kernels of its own, compiled at run time and launched through CuPy."""

from llmsrv_cupy.backend import CupyBackend

__all__ = ["CupyBackend"]
