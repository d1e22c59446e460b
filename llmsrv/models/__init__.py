"""Model families: each turns a file's settings and tensor names into a graph."""

from llmsrv.models.load import Model, load_model

__all__ = ["Model", "load_model"]
