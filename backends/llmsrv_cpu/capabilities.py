"""What the CPU backend can run and fuse."""

from llmsrv.graph import (
    AttentionCache,
    Clamp,
    Deepstack,
    HeadLinear,
    MambaHeads,
    MambaScan,
    Rotation,
    StateCache,
    WriteKv,
    ops,
)
from llmsrv.graph.passes import Capabilities, GatedDeltaNet, MixtureOfExperts
from llmsrv_cpu import _native

CAPABILITIES = Capabilities(
    "cpu",
    ops={
        ops.Rows: "table by",
        ops.Norm: "x weight epsilon centred bias",
        ops.Linear: "x weight bias cap",
        HeadLinear: "x weights kept",
        ops.Rope: "x rotation",
        ops.Attention: "q k v cache heads scale cap sinks causal radius position_bias images_both_ways",
        ops.Act: "gate up function",
        ops.Add: "a b",
        ops.Scale: "x weight",
        ops.Columns: "x start count",
        ops.Join: "a b",
        Deepstack: "x start",
        WriteKv: "x k v cache",
        Clamp: "x low high",
        ops.Route: "scores used renormalized gains gating bias groups used_groups",
        ops.ExpertFfn: "x routes experts function",
        ops.CausalConv: "x cache weight taps bias",
        MambaScan: "x steps cache heads rates step_bias skip",
        MambaHeads: "count size groups state_size",
        ops.DeltaScan: "x alpha beta cache heads rates alpha_bias epsilon tiled",
        ops.DeltaHeads: "key_heads value_heads key_size value_size",
        Rotation: "frequencies head_size axes",
        AttentionCache: "name kv_heads key_size value_size rotation window is_latent",
        StateCache: "name floats",
    },
    choices={
        "by": _native.Lookup.__members__,
        "function": _native.Activation.__members__,
        "gating": ("softmax", "sigmoid"),
    },
    fuses=(MixtureOfExperts, GatedDeltaNet),
    only_fused=(ops.Route, ops.ExpertFfn, ops.DeltaScan),
    gates=_native.Activation.__members__,
    residuals=True,
    matrix_form=lambda weight: None,  # one stage takes matrices of any types
    stacks_gates=True,
)
