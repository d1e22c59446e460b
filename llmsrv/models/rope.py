"""Rotary position settings. Every kind of scaling ends here, as a table of frequencies."""

import numpy as np
from numpy.typing import NDArray

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.graph import Ints, Rotation
from llmsrv.models.checkpoint import Checkpoint

_DEFAULT_BASE = 10000.0
_DIVISORS = ("rope_freqs", "")

_Table = NDArray[np.float64]


def read_rotation(checkpoint: Checkpoint, head_size: int) -> Rotation:
    # A damaged setting may overflow; the check below reports it.
    with np.errstate(all="ignore"):
        frequencies = (_from_gguf if checkpoint.is_gguf else _from_config)(checkpoint, head_size)
    if not (np.isfinite(frequencies) & (frequencies > 0)).all():
        raise BadFileError(checkpoint.settings.path, "its rope settings give frequencies that are not positive numbers")
    return Rotation(frequencies, head_size)


def halves_from_pairs(rotation: Rotation, heads: int) -> Ints:
    """The row order that takes dimensions 2i and 2i + 1 of each head to i and i + half, where the graph wants them."""
    turned = 2 * len(rotation.frequencies)
    one_head = np.r_[0:turned:2, 1:turned:2, turned : rotation.head_size]
    order: Ints = np.add.outer(np.arange(heads) * rotation.head_size, one_head).ravel().astype(np.int32)
    return order


def _unscaled(checkpoint: Checkpoint, base: float, turned: int, head_size: int) -> _Table:
    if turned % 2 or turned > head_size:
        raise checkpoint.unsupported(f"rope over {turned} dimensions of a head of {head_size}")
    return base ** (-np.arange(0, turned, 2, dtype=np.float64) / turned)


def _from_gguf(checkpoint: Checkpoint, head_size: int) -> _Table:
    settings, rope = checkpoint.settings, f"{checkpoint.family}.rope"
    kind = settings.get(f"{rope}.scaling.type", str, "linear")
    if kind not in ("none", "linear"):
        raise checkpoint.unsupported(f"rope scaling of type {quote(kind)}")
    turned = settings.count(f"{rope}.dimension_count", head_size)
    frequencies = _unscaled(checkpoint, settings.positive(f"{rope}.freq_base", _DEFAULT_BASE), turned, head_size)
    if kind == "linear":
        frequencies /= (
            settings.get(f"{rope}.scaling.factor", float, settings.get(f"{rope}.scale_linear", float, 0)) or 1
        )
    if checkpoint.has(_DIVISORS):
        frequencies /= checkpoint.vector(_DIVISORS, len(frequencies)).to_floats()
    return frequencies


def _from_config(checkpoint: Checkpoint, head_size: int) -> _Table:
    config = checkpoint.settings
    checkpoint.ignore(".rotary_emb.inv_freq")  # older checkpoints store the unscaled table
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise checkpoint.unsupported("rope that differs between layers")
    if rope.get("partial_rotary_factor", float, config.get("partial_rotary_factor", float, 1)) != 1:
        raise checkpoint.unsupported("partial_rotary_factor")
    base = rope.positive("rope_theta", config.positive("rope_theta", _DEFAULT_BASE))
    frequencies = _unscaled(checkpoint, base, head_size, head_size)
    match kind := rope.get("rope_type", str, rope.get("type", str, "default")):
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope.positive("factor")
        case "llama3":
            return _llama3(frequencies, rope)
    raise checkpoint.unsupported(f"rope scaling of type {quote(kind)}")


def _llama3(frequencies: _Table, rope: Fields) -> _Table:
    """Slows the dimensions that turn few times in the original context, keeps the fast ones, and blends between."""
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many < few:
        raise rope.wrong("high_freq_factor", "at least low_freq_factor")
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * np.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1)
    scaled: _Table = frequencies * (kept + (1 - kept) / rope.positive("factor"))
    return scaled
