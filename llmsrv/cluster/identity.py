"""Compares the versions that the front and a worker must agree on."""

import platform
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import xxhash

import llmsrv
from llmsrv.backend import BackendError, batch, protocols
from llmsrv.cluster import calls, tensors
from llmsrv.graph import compressed, head_linear, hyper_connections, image_ops, mamba, ngrams, ops, sparse
from llmsrv.system.extras import install_command

Identity = dict[str, str]

_OP_MODULES = ops, compressed, head_linear, hyper_connections, image_ops, mamba, ngrams, sparse


@cache
def own_identity() -> Identity:
    try:
        ray = version("ray")
    except PackageNotFoundError:
        raise BackendError(f"a cluster needs Ray; run `{install_command('cluster')}`") from None
    return {
        "llmsrv": llmsrv.__version__,
        "graph format": graph_format(),
        "Python": platform.python_version(),
        "Ray": ray,
    }


def graph_format() -> str:
    """Digests the fields of all that travels, so that two builds with one version number are told apart too."""
    shapes = [
        (name, _field_names(kind))
        for module in (*_OP_MODULES, batch, protocols, calls, tensors)
        for name, kind in sorted(vars(module).items())
        if isinstance(kind, type) and kind.__module__ == module.__name__
    ]
    return xxhash.xxh32_hexdigest(repr(shapes).encode())


def _field_names(kind: type) -> Sequence[str]:
    if is_dataclass(kind):
        return [field.name for field in fields(kind)]
    names: Sequence[str] = getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", ())
    return names


def mismatch(worker: Identity) -> str | None:
    """Says how a worker's versions differ from this front's, or gives None."""
    front = own_identity()
    if not (parts := [part for part in front if worker.get(part) != front[part]]):
        return None
    ours, theirs = (" and ".join(f"{part} {side.get(part)!s:.40}" for part in parts) for side in (front, worker))
    return f"the front has {ours}, and the worker has {theirs}; install the same on both"
