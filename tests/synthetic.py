"""The package's seeded weights and graphs, under the name that tests import."""

from llmsrv.graph.synthetic import FLOAT_TYPES, WEIGHT_TYPES, matrix, rotation, transformer, vector

__all__ = ["FLOAT_TYPES", "WEIGHT_TYPES", "matrix", "rotation", "transformer", "vector"]
