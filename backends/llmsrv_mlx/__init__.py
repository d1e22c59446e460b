"""llmsrv's backend for Apple silicon. Importing it does not import MLX."""

from llmsrv_mlx.backend import MlxBackend

__all__ = ["MlxBackend"]
