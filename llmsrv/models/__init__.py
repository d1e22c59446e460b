"""Model families: each turns a file's settings and tensor names into a graph."""

from llmsrv.models.load import Model, load_model
from llmsrv.models.options import LoadOptions, RopeFlags

__all__ = ["LoadOptions", "Model", "RopeFlags", "load_model"]
