"""The op that gives each head a matrix of its own."""

from dataclasses import dataclass

from llmsrv.graph.ops import Op, Widths
from llmsrv.graph.weights import Weight


@dataclass(frozen=True)
class HeadLinear(Op, inputs=("x",), mixes_tokens=False, reads_batch=False):
    """Multiplies head h of x by weights[h]. A head's first `kept` columns are not multiplied, and stay in front."""

    x: str
    weights: tuple[Weight, ...]  # all of one shape and type
    kept: int = 0

    def width(self, widths: Widths) -> int:
        return len(self.weights) * (self.kept + self.weights[0].rows)
