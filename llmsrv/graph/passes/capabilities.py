"""What a backend can run and fuse, and the pass that refuses anything else by name."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from llmsrv.graph.ops import Op
from llmsrv.graph.passes.instructions import Instruction
from llmsrv.graph.weights import Weight
from llmsrv.system.errors import BackendError, UnsupportedOpError


@dataclass(frozen=True)
class Capabilities:
    """Lists what a backend has, so that whatever is added to the ops later is refused until the backend lists it."""

    backend: str  # its name, for errors
    # Each op, and each dataclass within one, with the fields that the backend heeds, separated by spaces.
    # Any other field must be at its default.
    ops: Mapping[type, str]
    choices: Mapping[str, Collection[str]]  # the values that it knows, for each field that chooses a variant by name
    limits: Callable[[Op], str | None] = lambda op: None  # names what else it cannot run in an op, such as a size

    fuses: Collection[type] = ()  # which of RopeAttention, MixtureOfExperts and GatedDeltaNet it has
    only_fused: Collection[type[Op]] = ()  # the ops that it runs only as a part of those
    gates: Collection[str] = ()  # the activations that a matmul can apply to a gate
    residuals: bool = False  # a matmul can add a residual
    matrix_form: Callable[[Weight], Hashable] = lambda weight: weight.type  # weights share a matmul if it is equal
    stacks_gates: bool = False  # a gated projection can share a matmul with others

    def check_ops(self, ops: Iterable[Op]) -> None:
        """Raises BackendError for the first op, field or choice that the backend lacks."""
        for op in ops:
            if lacking := next(self._lacking(op), None) or self.limits(op):
                raise self._refusal(lacking)

    def check_fused(self, instructions: Iterable[Instruction]) -> None:
        """Raises BackendError for an op that fusing left alone, if the backend cannot run it alone."""
        for op in instructions:
            if type(op) in self.only_fused:
                raise self._refusal(f"{type(op).__name__} without the ops that it is fused with")

    def _lacking(self, part: Any) -> Iterator[str]:
        name = type(part).__name__
        if type(part) not in self.ops:
            yield name
            return
        heeded = {"out", *self.ops[type(part)].split()}
        for field in fields(part):
            value = getattr(part, field.name)
            if field.name not in heeded:
                if type(value) is not type(field.default) or value != field.default:
                    yield f"{name}.{field.name}"
            elif field.name in self.choices and value not in self.choices[field.name]:
                yield f"{name} with {field.name}={value!r}"
            elif is_dataclass(value) and not isinstance(value, Weight):
                yield from self._lacking(value)

    def _refusal(self, lacking: str) -> BackendError:
        hint = "serve it on the CPU with --device none"
        if self.backend == "cpu":
            hint = "try --backend reference, which runs everything, slowly"
        return UnsupportedOpError(f"the {self.backend} backend cannot run this model's {lacking}; {hint}")
