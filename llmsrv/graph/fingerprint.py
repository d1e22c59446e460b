"""What stored KV depends on."""

from dataclasses import dataclass, fields, is_dataclass

import numpy as np
import xxhash

from llmsrv.graph.graph import Graph
from llmsrv.graph.kv_format import KvFormat
from llmsrv.graph.weights import Weight


@dataclass(frozen=True)
class Fingerprint:
    model: bytes  # 16 bytes. If it differs, stored tokens and KV belong to another model
    numerics: bytes  # 16 bytes. If only this differs, the tokens still serve, and the KV is computed again
    cell_bytes: int
    window_bytes: int = 0
    state_bytes: int = 0

    def bytes_of(self, kind: int) -> int:
        """Gives the size of one cell of a kind of cache."""
        return (self.cell_bytes, self.window_bytes, self.state_bytes)[kind]


def fingerprint(graph: Graph, kv_format: KvFormat, runner_numerics: str, stored: Graph | None = None) -> Fingerprint:
    """Digests the stored tensors alone for `model`, and those with every field of the graph for `numerics`.

    It reads every stored tensor once, however many weights are cut from it. If settings were overridden, `stored` is
    the graph without that: a few small weights are made from settings, and must not make it another model.
    """
    named = {id(weight.data): weight for weight in (stored or graph).weights()}
    tensors = named | {id(weight.data): weight for weight in graph.weights()}
    digests = {key: _stored_bytes_digest(weight) for key, weight in tensors.items()}

    def spell(part: object) -> object:
        if isinstance(part, Weight):
            return digests[id(part.data)], part.type, part.shape, spell(part.row_order), part.factors
        if isinstance(part, np.ndarray):
            return xxhash.xxh3_128_digest(part.tobytes())
        if is_dataclass(part):
            return type(part).__name__, [(field.name, spell(getattr(part, field.name))) for field in fields(part)]
        return [spell(each) for each in part] if isinstance(part, tuple) else part

    # Slot files outlive releases, so the model's part must never depend on names or on how the graph is built.
    model = xxhash.xxh3_128_digest(b"".join(sorted(digests[key] for key in named)))
    numerics = xxhash.xxh3_128_digest(repr(spell((graph, kv_format, runner_numerics))).encode())
    return Fingerprint(model, numerics, *kv_format.sizes(graph))


def _stored_bytes_digest(weight: Weight) -> bytes:
    digest = xxhash.xxh3_128()
    for _, rows in Weight(weight.name, "I8", weight.data.shape, weight.data, weight.origin).chunks():
        digest.update(rows.data)
    return digest.digest()
