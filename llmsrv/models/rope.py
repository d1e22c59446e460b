"""Rotary position settings. Every kind of scaling ends here, as a table of frequencies and a magnitude."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.graph import Ints, Rotation
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.options import RopeFlags

_DEFAULT_BASE = 10000.0
_MOST_CONTEXT = 2**30

_Table = NDArray[np.float64]


class ScaledRope(NamedTuple):
    rotation: Rotation
    magnitude: float  # by which the rope dimensions of both queries and keys grow
    score_factor: float = 1  # by which YaRN multiplies whole scores, in latent attention only


@dataclass(frozen=True)
class _Rope:
    base: float
    rope_dims: int
    original: int  # the context that the unscaled frequencies were trained on
    kind: str = "linear"  # or "yarn"
    factor: float = 1
    divisors: _Table | float = 1  # of each frequency
    gain: float = 1
    yarn_magnitude: float | None = None  # None follows from the factor
    mscale: float = 1  # and then from these two weights of its logarithm, above and below the line
    mscale_all_dim: float = 0
    score_mscale: float = 0  # the same kind of weight, for latent attention's whole scores
    kept: float = 1  # how much of the fast dimensions YaRN leaves unscaled
    beta_fast: float = 32
    beta_slow: float = 1
    whole_dimensions: bool = True  # YaRN's ramp starts and ends at them


def read_rope(file: Checkpoint, head_size: int, *, local: bool = False, latent: bool = False) -> ScaledRope:
    """Reads a model's rope. `local` asks for the one that some families give windowed layers, which ignores flags.

    With `latent`, `head_size` counts only the dimensions that have rope.
    """
    # A damaged setting may overflow; the check below reports it.
    with np.errstate(all="ignore"):
        rope = _from_gguf(file, head_size, local) if file.is_gguf else _from_config(file, head_size, local, latent)
        if latent and file.is_gguf and rope.mscale_all_dim:
            # These families' files hold a tenth of mscale_all_dim, and no mscale, which their models set equal to it.
            weight = 10 * rope.mscale_all_dim
            rope = replace(rope, mscale=weight, mscale_all_dim=weight, score_mscale=weight)
        if not local:
            rope = _with_flags(file, rope)
            file.warnings.update(_doubts(file.options.rope, rope, file.context_length))
        frequencies, magnitude = _table(rope)
    if not (np.isfinite(frequencies) & (frequencies >= 0)).all() or not frequencies[0] or not 0 < magnitude < 1e6:
        raise BadFileError(file.settings.path, "its rope settings give frequencies that are not positive numbers")
    if rope.kind == "yarn" or file.options.rope.rope_scale > 0:
        file.context_length = max(file.context_length, int(min(_MOST_CONTEXT, rope.original * rope.factor)))
    file.has_rope = True
    score_factor = _yarn_magnitude(rope.factor, rope.score_mscale) ** 2 if latent and rope.kind == "yarn" else 1
    return ScaledRope(Rotation(frequencies, head_size), magnitude, score_factor)


def with_axes(file: Checkpoint, rope: ScaledRope, usual: list[int], *, interleaved: bool) -> ScaledRope:
    """Shares the frequencies out among a token's position, y and x, as Qwen's models do for images.

    Each axis has a run of them, or else the three take turns for as long as y and x have any left.
    """
    settings, key = file.settings, file.key("rope.dimension_sections", "mrope_section")
    if not file.is_gguf:
        settings = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    sections = settings.get(key, list[int], usual)
    if len(sections) < 3 or min(sections) < 0 or max(sections) > 4096 or any(sections[3:]):
        raise settings.wrong(key, "how many frequencies each of three axes has")
    pairs = range(len(rope.rotation.frequencies))
    if interleaved:
        axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
    else:
        runs = [axis for axis in range(3) for _ in range(sections[axis])] or [0]
        axes = tuple(runs[pair % len(runs)] for pair in pairs)
    return rope._replace(rotation=replace(rope.rotation, axes=axes))


def halves_from_pairs(rotation: Rotation, heads: int) -> Ints:
    """Gives the row order that takes dimensions 2i and 2i + 1 of each head to i and i + half, as Rope pairs them."""
    rope_dims = 2 * len(rotation.frequencies)
    one_head = np.r_[0:rope_dims:2, 1:rope_dims:2, rope_dims : rotation.head_size]
    order: Ints = np.add.outer(np.arange(heads) * rotation.head_size, one_head).ravel().astype(np.int32)
    return order


def _unscaled(rope: _Rope) -> _Table:
    return rope.base ** (-np.arange(0, rope.rope_dims, 2, dtype=np.float64) / rope.rope_dims)


def _table(rope: _Rope) -> tuple[_Table, float]:
    if rope.kind != "yarn" or not rope.kept:
        return _unscaled(rope) / rope.factor / rope.divisors, rope.gain
    # The dimensions that turn this many times in the original context.
    turns = rope.original / (2 * np.pi * np.array([rope.beta_fast, rope.beta_slow]))
    low, high = rope.rope_dims * np.log(turns) / (2 * np.log(rope.base))
    if rope.whole_dimensions:
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, rope.rope_dims - 1)
    kept = rope.kept * (1 - np.clip((np.arange(rope.rope_dims // 2) - low) / max(high - low, 1e-3), 0, 1))
    usual = _yarn_magnitude(rope.factor, rope.mscale) / _yarn_magnitude(rope.factor, rope.mscale_all_dim)
    magnitude = rope.yarn_magnitude or usual
    return _unscaled(rope) / rope.divisors * (kept + (1 - kept) / rope.factor), rope.gain * magnitude


def _yarn_magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(1, factor))


def _with_flags(file: Checkpoint, rope: _Rope) -> _Rope:
    flags: RopeFlags = file.options.rope
    if flags.rope_scale > 0:
        rope = replace(rope, factor=flags.rope_scale, yarn_magnitude=None)
    if flags.rope_scaling:
        rope = replace(rope, kind=flags.rope_scaling, factor=1 if flags.rope_scaling == "none" else rope.factor)
    if flags.yarn_ext_factor >= 0:
        rope = replace(rope, kind="yarn" if flags.yarn_ext_factor else rope.kind, kept=flags.yarn_ext_factor)

    def given(flag: float, otherwise: float) -> float:
        return flag if flag > 0 else otherwise

    return replace(
        rope,
        base=given(flags.rope_freq_base, rope.base),
        original=flags.yarn_orig_ctx or rope.original,
        gain=rope.gain * given(flags.yarn_attn_factor, 1),
        beta_fast=given(flags.yarn_beta_fast, rope.beta_fast),
        beta_slow=given(flags.yarn_beta_slow, rope.beta_slow),
    )


def _doubts(flags: RopeFlags, rope: _Rope, context: int) -> Iterator[str]:
    """Warns of flags that look like a mistake. None is an error, since llama-server starts with each of them."""
    if flags.rope_scaling == "none" and flags.rope_scale > 0:
        yield "--rope-scale does nothing with --rope-scaling none; leave one of them out"
    elif flags.rope_scaling in ("linear", "yarn") and rope.factor == 1:
        yield f"--rope-scaling {flags.rope_scaling} stretches nothing by itself; add --rope-scale"
    elif 0 < flags.rope_scale < 1:
        yield "this scale shrinks the context; to stretch it, use --rope-scale over 1 or --rope-freq-scale under 1"
    if rope.kind != "yarn" and (flags.yarn_orig_ctx or max(flags.yarn_beta_fast, flags.yarn_beta_slow) > 0):
        yield "the --yarn flags are for YaRN, which is off; add --rope-scaling yarn"
    elif flags.yarn_orig_ctx > context:
        yield f"--yarn-orig-ctx is above this model's {context} tokens; give the context that it was trained on"


def _checked(file: Checkpoint, rope_dims: int, head_size: int) -> int:
    if rope_dims % 2 or not 0 < rope_dims <= head_size:
        raise file.unsupported(f"rope over {rope_dims} dimensions of a head of {head_size}")
    return rope_dims


def _is_long(file: Checkpoint, original: int) -> bool:
    """Chooses one of LongRoPE's two tables for all requests, or a reply would depend on how long it is going to be."""
    return min(file.context_length, file.options.context or file.context_length) > original


def _from_gguf(file: Checkpoint, head_size: int, local: bool) -> _Rope:
    settings, key, suffix = file.settings, f"{file.family}.rope", "_swa" if local else ""
    rope = _Rope(
        base=settings.positive(f"{key}.freq_base{suffix}", _DEFAULT_BASE),
        rope_dims=_checked(file, settings.count(f"{key}.dimension_count{suffix}", head_size), head_size),
        original=settings.count(f"{key}.scaling.original_context_length", file.context_length),
    )
    if local:
        return rope
    kind = settings.get(f"{key}.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise file.unsupported(f"rope scaling of type {quote(kind)}")
    factor = settings.get(f"{key}.scaling.factor", float, settings.get(f"{key}.scale_linear", float, 0)) or 1
    tables = {
        name: file.vector((f"rope_{name}", ""), rope.rope_dims // 2).to_floats().astype(np.float64)
        for name in ("freqs", "factors_long", "factors_short")
        if file.has((f"rope_{name}", ""))
    }
    # scaling.yarn_attn_factor is left unread, as in llama.cpp. The converter fills it from either of two keys of
    # config.json, of which one is YaRN's whole magnitude, and the other a factor that transformers does not apply.
    return replace(
        rope,
        kind=kind,
        factor=1 if kind == "none" else factor,
        divisors=tables.get(
            "freqs", tables.get("factors_long" if _is_long(file, rope.original) else "factors_short", 1)
        ),
        gain=settings.positive(f"{key}.scaling.attn_factor", 1),
        mscale_all_dim=file.positive_or_none("rope.scaling.yarn_log_multiplier", "") or 0,
        beta_fast=settings.positive(f"{key}.scaling.yarn_beta_fast", rope.beta_fast),
        beta_slow=settings.positive(f"{key}.scaling.yarn_beta_slow", rope.beta_slow),
    )


def _from_config(file: Checkpoint, head_size: int, local: bool, latent: bool) -> _Rope:
    config = file.settings
    file.ignore(r".*\.rotary_emb\.inv_freq")  # older checkpoints store the unscaled table
    own = config.section("rope_scaling" if config.values.get("rope_scaling") and not local else "rope_parameters")
    if any(isinstance(value, dict) for value in own.values.values()):
        if "rope_local_base_freq" not in config:
            raise file.unsupported("rope that differs between layers")
        own = own.section("sliding_attention" if local else "full_attention")
    kind = own.get("rope_type", str, own.get("type", str, "default"))
    usual_share = config.count("rotary_dim", head_size) / head_size
    share = own.positive("partial_rotary_factor", config.positive("partial_rotary_factor", usual_share))
    if latent:
        share = 1  # Mistral's share is of the whole query
    original = "original_max_position_embeddings"
    rope = _Rope(
        base=own.positive(
            "rope_theta", config.positive("rope_local_base_freq" if local else "rope_theta", _DEFAULT_BASE)
        ),
        rope_dims=_checked(file, head_size if kind == "proportional" else int(head_size * min(share, 2)), head_size),
        original=own.count(original, config.count(original, file.context_length)),
    )
    match "longrope" if "long_factor" in own else kind:
        case "default" | "mrope":  # `with_axes` reads its sections
            return rope
        case "linear":
            return replace(rope, factor=own.positive("factor"))
        case "llama3":
            return replace(rope, divisors=_llama3(rope, own))
        case "proportional":
            still = np.arange(head_size // 2) >= share * head_size // 2
            return replace(rope, factor=own.positive("factor", 1), divisors=np.where(still, np.inf, 1))
        case "yarn":
            return _yarn(rope, own, own.positive("factor", file.context_length / rope.original))
        case "longrope":
            return _longrope(file, rope, own)
    raise file.unsupported(f"rope scaling of type {quote(kind)}")


def _llama3(rope: _Rope, own: Fields) -> _Table:
    """Slows the dimensions that turn few times in the original context, keeps the fast ones, and blends between."""
    few, many = own.positive("low_freq_factor"), own.positive("high_freq_factor")
    if many < few:
        raise own.wrong("high_freq_factor", "at least low_freq_factor")
    turns = _unscaled(rope) * own.count("original_max_position_embeddings") / (2 * np.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1)
    divisors: _Table = 1 / (kept + (1 - kept) / own.positive("factor"))
    return divisors


def _yarn(rope: _Rope, own: Fields, factor: float) -> _Rope:
    if own.values.get("mscale") and own.values.get("mscale_all_dim"):
        rope = replace(rope, mscale=own.positive("mscale"), mscale_all_dim=own.positive("mscale_all_dim"))
    if own.values.get("mscale_all_dim"):
        rope = replace(rope, score_mscale=own.positive("mscale_all_dim"))
    return replace(
        rope,
        kind="yarn",
        factor=factor,
        yarn_magnitude=own.optional("attention_factor", float),
        beta_fast=own.positive("beta_fast", rope.beta_fast),
        beta_slow=own.positive("beta_slow", rope.beta_slow),
        whole_dimensions=own.get("truncate", bool, True),
    )


def _longrope(file: Checkpoint, rope: _Rope, own: Fields) -> _Rope:
    key = "long_factor" if _is_long(file, rope.original) else "short_factor"
    divisors = np.array(own.get(key, list[float]))
    if len(divisors) != rope.rope_dims // 2:
        raise own.wrong(key, f"a list of {rope.rope_dims // 2} numbers")
    stretch = max(1, own.positive("factor", file.context_length / rope.original))
    usual = math.sqrt(1 + math.log(stretch) / math.log(max(2, rope.original)))
    return replace(rope, divisors=divisors, gain=own.positive("attention_factor", usual))
