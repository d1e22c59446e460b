from collections.abc import Sequence
from enum import Enum

from llmsrv.backend import LogitsRequest, Move, Span
from llmsrv.graph import Bytes, Floats, Ints

STRIP_ROWS: int
WAYS_TO_READ: int

class WeightType(Enum): ...  # type: ignore[misc]  # members are named as in GGUF
class KvType(Enum): ...  # type: ignore[misc]
class Activation(Enum): ...  # type: ignore[misc]
class Gating(Enum): ...  # type: ignore[misc]
class Lookup(Enum): ...  # type: ignore[misc]

class Buffer:
    @property
    def width(self) -> int: ...

class MappingGuard:
    def __init__(self, whole_mapping: Bytes, /) -> None: ...
    @property
    def faulted(self) -> bool: ...

class Matrix:
    @property
    def rows(self) -> int: ...

# KV heads, key size, window, frequencies, value size, latent, Hadamard sizes
_Cache = tuple[int, int, int, Sequence[float], int, bool, tuple[int, int]]
_State = int | tuple[int, ...]  # a number of floats; or DeltaHeads' fields, then the convolution's taps
_Source = tuple[int, Buffer]  # a cache of entries, and each token's latest one
_Affine = tuple[Matrix, Floats | None, Sequence[tuple[int, Floats, Matrix, float]]]  # with its bias
# linear, gate, residual, out, keep floats, the gate's function, cap
_Projection = tuple[_Affine, _Affine | None, Buffer | None, Buffer, bool, Activation, float]
_Scores = tuple[list[int], list[float], Floats | None, list[int], list[float], float]

class Program:
    def __init__(
        self,
        instruction_set: str,
        threads: int,
        caches: Sequence[_Cache],
        recurrent: Sequence[_State],
        sizes: tuple[int, int, int],  # pages, window pages, states
        keys: KvType,
        values: KvType,
        entries: Sequence[tuple[int, int, int, int]],  # size, ratio, window, Hadamard size
        /,
    ) -> None: ...
    def new_buffer(self, width: int, quantized: bool, selected: bool, /) -> Buffer: ...
    def new_matrix(self, type: WeightType, rows: int, columns: int, lattice: Bytes, /) -> Matrix: ...
    def pack(self, matrix: Matrix, first_row: int, rows: Bytes, /) -> None: ...
    def borrow_matrix(
        self,
        type: WeightType,
        rows: int,
        columns: int,
        lattice: Bytes,
        data: Bytes,
        paged: bool,
        as_stored: bool,
        factor: float,
        /,
    ) -> Matrix: ...
    def pack_into(self, type: WeightType, columns: int, rows: Bytes, out: Bytes, /) -> None: ...
    def lock_weights(self) -> bool: ...
    def worker_ids(self) -> list[int]: ...
    def set_spin_time(self, microseconds: int, /) -> None: ...
    def place_weights(self, node_of_thread: Sequence[int], /) -> int: ...
    def read_input(self, out: Buffer, /) -> None: ...
    def look_up(self, table: Matrix, by: Lookup, out: Buffer, /) -> None: ...
    def replace_rows(self, x: Buffer, out: Buffer, /) -> None: ...
    def add_embeddings(self, x: Buffer, start: int, out: Buffer, /) -> None: ...
    def clamp(self, x: Buffer, low: float, high: float, out: Buffer, /) -> None: ...
    def select(self, x: Buffer, out: Buffer, /) -> None: ...
    def norm(
        self, x: Buffer, weight: Floats, epsilon: float, centred: bool, bias: Floats | None, out: Buffer, /
    ) -> None: ...
    def rope(
        self, x: Buffer, frequencies: Sequence[float], axes: Sequence[int], head_size: int, out: Buffer, /
    ) -> None: ...
    def activate(self, function: Activation, gate: Buffer, up: Buffer | None, out: Buffer, /) -> None: ...
    def scale(self, x: Buffer, factors: Floats, out: Buffer, /) -> None: ...
    def columns(self, x: Buffer, start: int, out: Buffer, /) -> None: ...
    def join(self, a: Buffer, b: Buffer, out: Buffer, /) -> None: ...
    def add(self, a: Buffer, b: Buffer, out: Buffer, /) -> None: ...
    def project(self, x: Buffer, projections: Sequence[_Projection], /) -> None: ...
    def head_linear(self, x: Buffer, matrices: Sequence[Matrix], kept: int, out: Buffer, /) -> None: ...
    def remember(self, k: Buffer, v: Buffer | None, cache: int, /) -> None: ...
    def attend(
        self,
        q: Buffer,
        cache: int,
        heads: int,
        scale: float,
        cap: float,
        sinks: Floats | None,
        causal: bool,
        radius: int | None,
        position_bias: Floats | None,
        images_both_ways: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def convolve(
        self, x: Buffer, cache: int, taps: int, factors: Floats, bias: Floats | None, out: Buffer, /
    ) -> None: ...
    def mamba_scan(
        self,
        x: Buffer,
        steps: Buffer,
        cache: int,
        shape: tuple[int, ...],  # MambaHeads' fields
        vectors: tuple[Floats, Floats, Floats],  # rates, step bias, skip
        out: Buffer,
        /,
    ) -> None: ...
    def gated_delta(
        self,
        x: Buffer,
        alpha: Buffer,
        beta: Buffer,
        cache: int,
        taps: int,
        vectors: tuple[Floats, Floats, Floats],  # taps, rates, alpha bias
        epsilon: float,
        tiled: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def mix_experts(
        self,
        x: Buffer,
        scores: Buffer,
        experts: Sequence[tuple[_Affine | None, ...]],
        used: int,
        function: Activation,
        renormalized: bool,
        gains: Floats | None,
        limit: float,
        gating: Gating,
        bias: Floats | None,
        groups: int,
        used_groups: int,
        chosen: Buffer | None,
        out: Buffer,
        /,
    ) -> None: ...
    def connect_streams(
        self,
        x: Buffer,
        update: Buffer | None,
        mixes: Buffer,
        scales: Floats,
        bias: Floats,
        streams: int,
        epsilon: float,
        iterations: int,
        out: Buffer,
        /,
    ) -> None: ...
    def pair_rope(
        self, x: Buffer, frequencies: Sequence[float], head_size: int, ratio: int, out: Buffer, /
    ) -> None: ...
    def compress(
        self, x: Buffer, gates: Buffer, cache: int, position_bias: Floats, ratio: int, halves: int, out: Buffer, /
    ) -> None: ...
    def top_entries(self, q: Buffer, weights: Buffer, keys: _Source, out: Buffer, /) -> None: ...
    def attend_compressed(
        self, q: Buffer, sources: Sequence[_Source], chosen: Buffer | None, scale: float, sinks: Floats, out: Buffer, /
    ) -> None: ...
    def delayed_rope(
        self, x: Buffer, frequencies: Sequence[float], axes: Sequence[int], cache: int, out: Buffer, /
    ) -> None: ...
    def top_blocks(self, q: Buffer, cache: int, block: int, out: Buffer, /) -> None: ...
    def attend_sparsely(
        self, q: Buffer, blocks: Buffer, cache: int, block: int, scale: float, out: Buffer, /
    ) -> None: ...
    def ngram_rows(
        self,
        parts: Sequence[Bytes],  # are not copied, but kept alive
        type: WeightType,
        columns: int,
        lattice: Bytes,
        multipliers: Sequence[int],
        sizes: Sequence[int],
        offsets: Sequence[int],
        boundary: int,
        cache: int,
        out: Buffer,
        /,
    ) -> None: ...
    def rooted_dots(self, a: Buffer, b: Buffer, out: Buffer, /) -> None: ...
    def finish_with_logits(self, logits: Buffer, last_hidden: Buffer, /) -> None: ...
    def finish_with_outputs(self, outputs: Sequence[Buffer], /) -> None: ...
    def step(
        self,
        tokens: Sequence[int],
        spans: Sequence[Span],
        logits_requests: Sequence[LogitsRequest],
        moves: Sequence[Move],
        inputs: Sequence[Floats],
        last_hidden_rows: Sequence[int],
        token_types: Sequence[int],
        positions: Sequence[int],
        embedding_rows: Sequence[int],
        embeddings: Floats | None,
        yx_positions: Ints | None,
        part: int,
        adapter_scales: Floats | None,
    ) -> tuple[list[_Scores], list[Floats], Floats | None]: ...
    def export_kv(self, kind: int, cells: Ints, out: Bytes, /) -> None: ...
    def import_kv(self, kind: int, cells: Ints, data: Bytes, /) -> None: ...
    def start_timing(self) -> None: ...
    def stop_timing(self) -> dict[str, float]: ...
    def release_pages(self, first: int, /) -> None: ...

def multiply_bytes(rounds: int) -> int: ...
def read_lines(memory: Bytes, way: int) -> int: ...
def instruction_sets() -> list[str]: ...
def change_time(descriptor: int, /) -> int: ...
def make_private(whole_pages: Bytes, /) -> bool: ...
def lock_memory(data: Bytes, /) -> bool: ...
def takes_blocks(type: WeightType, /) -> bool: ...
def packed_bytes(type: WeightType, rows: int, columns: int, /) -> int: ...
