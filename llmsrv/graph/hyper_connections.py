"""The ops of manifold-constrained hyper-connections, in which the residual is several streams side by side.

Both read `mixes`, a projection of all the streams. For n streams it has n columns for collapsing, n for the update,
and then a matrix of [source, target].
"""

from dataclasses import dataclass

from llmsrv.graph.ops import Op, Widths
from llmsrv.graph.weights import Weight


@dataclass(frozen=True)
class CollapseStreams(Op, inputs=("x", "mixes"), mixes_tokens=False, reads_batch=False):
    """Sums the streams, each times sigmoid(mix * scale + bias) + epsilon. It reads only the first n mixes."""

    x: str
    mixes: str
    scales: Weight  # these two have a number for each column of the mixes
    bias: Weight
    streams: int
    epsilon: float

    def width(self, widths: Widths) -> int:
        return widths[self.x] // self.streams


@dataclass(frozen=True)
class ExpandStreams(Op, inputs=("x", "update", "mixes"), mixes_tokens=False, reads_batch=False):
    """Mixes the streams by a matrix, and adds the update to each, times 2 * sigmoid(mix * scale + bias).

    Each row of the matrix is a softmax plus epsilon. Sinkhorn's iteration then divides columns and rows in turn by
    their sums plus epsilon, starting and ending with the columns.
    """

    x: str
    update: str
    mixes: str
    scales: Weight
    bias: Weight
    streams: int
    epsilon: float
    iterations: int  # how often the columns are divided

    def width(self, widths: Widths) -> int:
        return widths[self.x]
