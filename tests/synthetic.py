"""The package's seeded weights and graphs, under the name that tests import."""

from llmsrv.graph import FLOAT_TYPES
from llmsrv.graph.synthetic import WEIGHT_TYPES, hybrid, matrix, rotation, transformer, vector

__all__ = ["FLOAT_TYPES", "WEIGHT_TYPES", "hybrid", "matrix", "rotation", "transformer", "vector"]
