"""The package's seeded weights and graphs, under the name that tests import."""

from llmsrv.backend.testing.synthetic import WEIGHT_TYPES, hybrid, matrix, rotation, transformer, vector
from llmsrv.graph import FLOAT_TYPES

__all__ = ["FLOAT_TYPES", "WEIGHT_TYPES", "hybrid", "matrix", "rotation", "transformer", "vector"]
