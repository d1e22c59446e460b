"""Mixtures of experts, however their matrices are stored."""

from collections.abc import Sequence

from llmsrv.formats.files import BadFileError
from llmsrv.graph import Activation, Affine, Expert, ExpertFfn, Linear, Ops, Route, Weight
from llmsrv.models.checkpoint import NOT_THIS_FAMILY, Names, constant, reworked, transposed
from llmsrv.models.decoder import Decoder

_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_GGUF_SIGMOID = 2  # as expert_gating_func


def expert_count(model: Decoder) -> int:
    return model.file.count_or_zero("expert_count", "num_experts")


def router(model: Decoder, layer: int, name: str, x: str = "y") -> Linear:
    """Reads the Linear that gives "scores". --quantize leaves it alone, as a small error picks another expert."""
    file, names = model.file, model.names(layer, "ffn_gate_inp", name)
    count = file.count("expert_count", "num_experts")
    return Linear("scores", x, file.unpacked(names, count, model.width), file.bias(names, count))


def read_experts(
    model: Decoder,
    layer: int,
    module: str,
    size: int,
    *,
    may_be_transposed: bool = False,
    gated: bool = True,
    width: int | None = None,
) -> list[Expert]:
    """Reads a layer's experts. `module` is Hugging Face's name for all of them, and `width` that of their input."""
    file, count, width = model.file, expert_count(model), width or model.width
    if may_be_transposed and (found := _transposed_experts(model, layer, module, size)):
        return found

    def stack(part: str, rows: int, columns: int) -> Weight | None:
        names, suffix = model.names(layer, f"ffn_{part}_exps", f"{module}.{part}_proj"), file.pick("weight", "")
        return file.weight(names, count, rows, columns, part=suffix) if file.has(names, suffix) else None

    def matrices(part: str, rows: int, columns: int) -> list[Weight]:
        if whole := stack(part, rows, columns):
            return [whole.take(range(number * rows, (number + 1) * rows)) for number in range(count)]
        if part != "down" and (both := stack("gate_up", 2 * rows, columns)):
            starts = range(rows if part == "up" else 0, 2 * rows * count, 2 * rows)
            return [both.take(range(start, start + rows)) for start in starts]
        own = (
            _MIXTRAL_NAMES[part] if module.startswith(("block_sparse_moe", "feed_forward", "ffn.")) else f"{part}_proj"
        )
        names = (model.names(layer, f"ffn_{part}.{number}", f"{module}.{number}.{own}") for number in range(count))
        found = [file.weight(each, rows, columns) for each in names]
        if len({weight.type for weight in found}) > 1:
            raise BadFileError(file.path, f"the experts of layer {layer} differ in type", NOT_THIS_FAMILY)
        return found

    def affines(part: str, rows: int, columns: int) -> list[Affine]:
        names = model.names(layer, f"ffn_{part}_exps", f"{module}.{part}_proj")
        biases = split_biases(model, names, "bias", rows) if file.has(names, "bias") else [None] * count
        return [Affine(*pair) for pair in zip(matrices(part, rows, columns), biases, strict=True)]

    ups = affines("up", size, width)
    gates = affines("gate", size, width) if gated else [None] * count
    return list(map(Expert, gates, ups, affines("down", width, size)))


def _transposed_experts(model: Decoder, layer: int, module: str, size: int) -> list[Expert]:
    """Reads stacks of [experts, inputs, outputs] from safetensors. Gives none if the file has another layout."""
    file, count, width = model.file, expert_count(model), model.width
    names = [model.names(layer, "", f"{module}.{part}_proj") for part in ("gate_up", "down")]
    if not file.has(names[0], ""):
        return []
    both, down = (file.floats(each, count, None, None, part="") for each in names)
    if (both.shape[1:], down.shape[1:]) != ((width, 2 * size), (size, width)):
        return []

    def expert(number: int) -> Expert:
        gate_up = file.packed(transposed(both, number))
        gate, up = (Affine(gate_up.take(range(start, start + size))) for start in (0, size))
        return Expert(gate, up, Affine(file.packed(transposed(down, number))))

    return list(map(expert, range(count)))


def shared_expert(model: Decoder, layer: int, module: str, size: int) -> Ops:
    """Reads the FFN that every token goes through, which ends in "down"."""
    return model.gated(lambda part: model.names(layer, f"ffn_{part}_shexp", f"{module}.{part}_proj"), size)


def split_biases(model: Decoder, names: Names, part: str, size: int, columns: slice = slice(None)) -> list[Weight]:
    whole = model.file.floats(names, expert_count(model), size, part=part)
    kept = len(range(size)[columns])
    return [
        reworked(whole.take(range(number, number + 1)), kept, lambda row: row[:, columns])
        for number in range(whole.rows)
    ]


def mixture(
    model: Decoder,
    experts: Sequence[Expert],
    x: str = "y",
    *,
    function: Activation | None = None,
    renormalized: bool = True,
    gains: Weight | None = None,
) -> Ops:
    """Routes x by "scores" through the experts, and gives "mixed"."""
    route = Route("routes", "scores", used_count(model, len(experts)), renormalized, gains)
    return route, ExpertFfn("mixed", x, "routes", tuple(experts), function or model.activation)


def sigmoid_mixture(model: Decoder, layer: int, experts: Sequence[Expert], bias_name: str, x: str = "y") -> Ops:
    """Routes x by the sigmoids of "scores", and gives "mixed". `bias_name` is Hugging Face's, within the layer."""
    file, count = model.file, len(experts)
    file.expect(file.key("expert_gating_func", "scoring_func"), file.pick(_GGUF_SIGMOID, "sigmoid"))
    groups = file.count_or_zero("expert_group_count", "n_group") or 1
    used_groups = file.count("expert_group_used_count", "topk_group") if groups > 1 else 1
    if count % groups or used_groups > groups or (groups > 1 and count < 2 * groups):
        raise file.unsupported(f"using {used_groups} of {groups} groups of {count} experts")
    scale = file.positive_or_none("expert_weights_scale", "routed_scaling_factor")
    route = Route(
        *("routes", "scores", used_count(model, count // groups * used_groups, layer)),
        renormalized=file.settings.get(file.key("expert_weights_norm", "norm_topk_prob"), bool, True),
        gains=constant(*[scale] * count) if scale else None,
        gating="sigmoid",
        bias=file.vector(model.names(layer, "exp_probs_b.bias", bias_name), count, part=""),
        groups=groups,
        used_groups=used_groups,
    )
    return route, ExpertFfn("mixed", x, "routes", tuple(experts), model.activation)


def used_count(model: Decoder, among: int, layer: int = 0) -> int:
    used = model.file.count_at(layer, "expert_used_count", "num_experts_per_tok")
    if used > among:
        raise model.file.unsupported(f"using {used} of {among} experts")
    return used
