"""Models as data: ops, weights and what they cache."""

from llmsrv.graph.caches import AttentionCache, Cache, CacheKind, EntryCache, Rotation, StateCache
from llmsrv.graph.compressed import Compress, CompressedAttention, PairRope, TopEntries
from llmsrv.graph.graph import HIDDEN, Graph
from llmsrv.graph.head_linear import HeadLinear
from llmsrv.graph.hyper_connections import CollapseStreams, ExpandStreams
from llmsrv.graph.image_ops import Clamp, Deepstack, WriteKv
from llmsrv.graph.kv_format import KvFormat, KvType
from llmsrv.graph.mamba import MambaHeads, MambaScan
from llmsrv.graph.ngrams import NgramRows, RootedDots
from llmsrv.graph.ops import (
    INPUT,
    Act,
    Activation,
    Add,
    Affine,
    Attention,
    CausalConv,
    Columns,
    DeltaHeads,
    DeltaScan,
    Expert,
    ExpertFfn,
    Join,
    Linear,
    Norm,
    Op,
    Ops,
    Rope,
    Route,
    Rows,
    Scale,
)
from llmsrv.graph.sparse import DelayedRope, SparseAttention, TopBlocks
from llmsrv.graph.weights import FLOAT_TYPES, Bytes, Floats, Ints, Origin, Weight

__all__ = [
    "FLOAT_TYPES",
    "HIDDEN",
    "INPUT",
    "Act",
    "Activation",
    "Add",
    "Affine",
    "Attention",
    "AttentionCache",
    "Bytes",
    "Cache",
    "CacheKind",
    "CausalConv",
    "Clamp",
    "CollapseStreams",
    "Columns",
    "Compress",
    "CompressedAttention",
    "Deepstack",
    "DelayedRope",
    "DeltaHeads",
    "DeltaScan",
    "EntryCache",
    "ExpandStreams",
    "Expert",
    "ExpertFfn",
    "Floats",
    "Graph",
    "HeadLinear",
    "Ints",
    "Join",
    "KvFormat",
    "KvType",
    "Linear",
    "MambaHeads",
    "MambaScan",
    "NgramRows",
    "Norm",
    "Op",
    "Ops",
    "Origin",
    "PairRope",
    "RootedDots",
    "Rope",
    "Rotation",
    "Route",
    "Rows",
    "Scale",
    "SparseAttention",
    "StateCache",
    "TopBlocks",
    "TopEntries",
    "Weight",
    "WriteKv",
]
