"""One view of a model's settings and tensors, so that a family is written once for GGUF and safetensors.

Wherever the two formats differ in a name, a method takes both: GGUF's first, then Hugging Face's.
"""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.graph import Ints, Linear, Norm, Weight

T = TypeVar("T")

Names = tuple[str, str]

_NOT_THIS_FAMILY = "the file is damaged or of an unsupported variant, so download it again or use another model"


class Checkpoint:
    def __init__(self, path: Path, family: str, settings: Fields, tensors: dict[str, Weight], *, is_gguf: bool) -> None:
        self.path = path
        self.family = family
        self.settings = settings
        self.is_gguf = is_gguf
        self._tensors = tensors
        self._unused = set(tensors)

    def pick(self, gguf: T, hugging_face: T) -> T:
        return gguf if self.is_gguf else hugging_face

    def key(self, gguf: str, hugging_face: str) -> str:
        """The name of a setting. GGUF's is given without the family in front."""
        return self.pick(f"{self.family}.{gguf}", hugging_face)

    def count(self, gguf: str, hugging_face: str, default: int | None = None) -> int:
        return self.settings.count(self.key(gguf, hugging_face), default)

    def positive(self, gguf: str, hugging_face: str, default: float | None = None) -> float:
        return self.settings.positive(self.key(gguf, hugging_face), default)

    def unsupported(self, what: str) -> BadFileError:
        return BadFileError(self.settings.path, f"{what} is not supported", "use another model")

    def has(self, names: Names, part: str = "weight") -> bool:
        return f"{self.pick(*names)}.{part}" in self._tensors

    def weight(self, names: Names, *shape: int | None, part: str = "weight") -> Weight:
        """The tensor NAME.PART. A dimension of None may have any size."""
        name = f"{self.pick(*names)}.{part}"
        if name not in self._tensors:
            raise BadFileError(self.path, f"tensor {name} is missing", _NOT_THIS_FAMILY)
        weight = self._tensors[name]
        if len(weight.shape) != len(shape) or any(a not in (None, b) for a, b in zip(shape, weight.shape, strict=True)):
            expected = " x ".join("any" if size is None else str(size) for size in shape)
            cause = f"tensor {name} is {' x '.join(map(str, weight.shape))}, but the settings make it {expected}"
            raise BadFileError(self.path, cause, _NOT_THIS_FAMILY)
        self._unused.discard(name)
        return weight

    def vector(self, names: Names, size: int, part: str = "weight") -> Weight:
        weight = self.weight(names, size, part=part)
        if weight.type not in ("F32", "F16", "BF16"):
            raise BadFileError(self.path, f"tensor {weight.name} is {weight.type}, not floats", _NOT_THIS_FAMILY)
        return weight

    def norm(self, out: str, x: str, names: Names, width: int, epsilon: float) -> Norm:
        return Norm(out, x, self.vector(names, width), epsilon)

    def linear(self, out: str, x: str, names: Names, outputs: int, inputs: int) -> Linear:
        """With a bias if the file has one."""
        bias = self.vector(names, outputs, "bias") if self.has(names, "bias") else None
        return Linear(out, x, self.weight(names, outputs, inputs), bias)

    def ignore(self, suffix: str) -> None:
        self._unused = {name for name in self._unused if not name.endswith(suffix)}

    def check_all_used(self) -> None:
        """A tensor left over means that the model computes something that the graph does not."""
        if self._unused:
            others = f" and {len(self._unused) - 1} more" if len(self._unused) > 1 else ""
            cause = f"the {self.family} family has no use for tensor {quote(min(self._unused))}{others}"
            raise BadFileError(self.path, cause, _NOT_THIS_FAMILY)


def reorder_outputs(op: Linear, order: Ints) -> Linear:
    """Output i becomes the stored output order[i]. The matrix stays in its file."""
    bias = op.bias and Weight.from_floats(op.bias.name, op.bias.to_floats()[order])
    return replace(op, weight=replace(op.weight, row_order=order), bias=bias)
