"""What stored KV depends on."""

from dataclasses import dataclass, fields, is_dataclass, replace

import numpy as np
import xxhash

from llmsrv.graph.backend import KvFormat
from llmsrv.graph.ops import Graph
from llmsrv.graph.weights import Weight


@dataclass(frozen=True)
class Fingerprint:
    model: bytes  # 16 bytes. If it differs, stored tokens and KV belong to another model
    numerics: bytes  # 16 bytes. If only this differs, the tokens still serve, and the KV is computed again
    cell_bytes: int


def fingerprint(graph: Graph, kv_format: KvFormat, runner_numerics: str) -> Fingerprint:
    """Reads every weight once."""
    digests = {weight: _stored_bytes_digest(weight) for weight in graph.weights()}

    def spell(part: object) -> object:
        if isinstance(part, Weight):
            return digests[part], spell(part.row_order)
        if isinstance(part, np.ndarray):
            return xxhash.xxh3_128_digest(part.tobytes())
        if is_dataclass(part):
            return type(part).__name__, [spell(getattr(part, field.name)) for field in fields(part)]
        return [spell(each) for each in part] if isinstance(part, tuple) else part

    # Slot files outlive releases, so the model's part must never depend on names or on how the graph is built.
    model = xxhash.xxh3_128_digest(b"".join(sorted(digests.values())))
    numerics = xxhash.xxh3_128_digest(repr(spell((graph, kv_format, runner_numerics))).encode())
    return Fingerprint(model, numerics, kv_format.cell_bytes(graph))


def _stored_bytes_digest(weight: Weight) -> bytes:
    digest = xxhash.xxh3_128()
    for _, rows in replace(weight, row_order=None).chunks():
        digest.update(rows.data)
    return digest.digest()
