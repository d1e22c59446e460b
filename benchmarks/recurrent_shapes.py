"""The settings and the tensors' shapes of the benchmark models that have recurrent layers."""

from typing import Any

from benchmarks.model_writer import Layout, Shapes

# Granite 4.0 H Micro and LFM2-1.2B have these in common.
_WIDTH, _FFN, _HEADS, _KV_HEADS, _HEAD_SIZE = 2048, 8192, 32, 8, 64
_EVERY_LAYER: Shapes = {
    "attn_norm.weight": (_WIDTH,),
    "ffn_norm.weight": (_WIDTH,),
    "ffn_gate.weight": (_FFN, _WIDTH),
    "ffn_up.weight": (_FFN, _WIDTH),
    "ffn_down.weight": (_WIDTH, _FFN),
}
_ATTENTION: Shapes = {
    "attn_q.weight": (_WIDTH, _WIDTH),
    "attn_k.weight": (_KV_HEADS * _HEAD_SIZE, _WIDTH),
    "attn_v.weight": (_KV_HEADS * _HEAD_SIZE, _WIDTH),
    "attn_output.weight": (_WIDTH, _WIDTH),
}


def _layout(family: str, own: dict[str, Any], layers: list[Shapes], last_norm: str, vocabulary: int) -> Layout:
    settings = own | {
        "block_count": len(layers),
        "context_length": 131072,
        "embedding_length": _WIDTH,
        "feed_forward_length": _FFN,
        "attention.head_count": _HEADS,
        "attention.head_count_kv": [_KV_HEADS if "attn_q.weight" in layer else 0 for layer in layers],
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    shapes: Shapes = {"token_embd.weight": (vocabulary, _WIDTH), f"{last_norm}.weight": (_WIDTH,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (_EVERY_LAYER | layer).items()}
    return family, {f"{family}.{key}": value for key, value in settings.items()}, shapes


def granite_hybrid(vocabulary: int) -> Layout:
    """Gives the first 10 of Granite 4.0 H Micro's 40 layers."""
    heads, inner, state_size, taps = 64, 4096, 128, 4
    channels = inner + 2 * state_size
    mamba: Shapes = {
        "ssm_in.weight": (inner + channels + heads, _WIDTH),
        "ssm_conv1d.weight": (channels, taps),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm.weight": (1, inner),
        "ssm_out.weight": (_WIDTH, inner),
    }
    own = {
        "ssm.conv_kernel": taps,
        "ssm.state_size": state_size,
        "ssm.group_count": 1,
        "ssm.inner_size": inner,
        "ssm.time_step_rank": heads,
        "rope.scaling.finetuned": False,
        "attention.scale": 1 / _HEAD_SIZE,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 8.0,
    }
    layers = [_ATTENTION if index == 5 else mamba for index in range(10)]
    return _layout("granitehybrid", own, layers, "output_norm", vocabulary)


def lfm2(vocabulary: int) -> Layout:
    """Gives the first 9 of LFM2-1.2B's 16 layers."""
    taps = 3
    convolution: Shapes = {
        "shortconv.in_proj.weight": (3 * _WIDTH, _WIDTH),
        "shortconv.conv.weight": (_WIDTH, taps),
        "shortconv.out_proj.weight": (_WIDTH, _WIDTH),
    }
    attention = _ATTENTION | {"attn_q_norm.weight": (_HEAD_SIZE,), "attn_k_norm.weight": (_HEAD_SIZE,)}
    layers = [attention if index % 3 == 2 else convolution for index in range(9)]
    return _layout("lfm2", {"shortconv.l_cache": taps, "rope.freq_base": 1e6}, layers, "token_embd_norm", vocabulary)
