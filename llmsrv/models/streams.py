"""Qwen4's residual streams, which lie side by side in a row. A block reads a gated mean of them, and adds to each."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from llmsrv.graph import Act, Add, Columns, Join, Norm, Ops, Scale, Weight
from llmsrv.models.checkpoint import Names, reworked
from llmsrv.models.decoder import Decoder

NamesOf = Callable[[str, str], Names]  # takes the ends of a tensor's two names

_NORM = "norm", "hc_norm"


@dataclass(frozen=True)
class Streams:
    """Builds the ops on the streams. Each method names the values on its way after `out`, which it ends with."""

    model: Decoder
    count: int
    rank: int  # of the product of matrices that gives the gates

    @property
    def width(self) -> int:
        return self.count * self.model.width

    def repeat(self, out: str, x: str) -> Ops:
        """Copies a value to every stream."""

        def copies(name: str, count: int) -> Ops:
            if count == 2:
                return (Join(name, x, x),)
            part = f"{out}.{count}"
            if count % 2:
                return *copies(part, count - 1), Join(name, part, x)
            return *copies(part, count // 2), Join(name, part, part)

        return copies(out, self.count)

    def norm(self, out: str, x: str, names: Names) -> Ops:
        """Normalizes each stream alone, with weights of its own."""
        model, file, stored = self.model, self.model.file, self._gains(names)
        return (
            Norm(f"{out}.unit", x, _filled(stored, model.width, 1), model.epsilon),
            Scale(out, f"{out}.unit", reworked(stored, self.width, lambda values: values + file.pick(0, 1))),
        )

    def read(self, out: str, x: str, names: NamesOf) -> Ops:
        """Gives the mean of the normalized streams, each column of which has a gate."""
        file, width = self.model.file, self.model.width
        share = _filled(self._gains(names(*_NORM)), 1, 1 / self.count)
        down, up = names("down", "input_mix_weight_down"), names("up", "input_mix_weight_up")
        sums = [f"{out}.0", *(f"{out}.sum{stream}" for stream in range(1, self.count))]
        return (
            *self.norm(f"{out}.normed", x, names(*_NORM)),
            file.linear(f"{out}.down", f"{out}.normed", down, self.rank, self.width),
            Scale(f"{out}.shrunk", f"{out}.down", share),
            Act(f"{out}.active", f"{out}.shrunk", None, "silu"),
            file.linear(f"{out}.gates", f"{out}.active", up, self.width, self.rank),
            Act(f"{out}.gated", f"{out}.gates", f"{out}.normed", "sigmoid"),
            *(Columns(f"{out}.{stream}", f"{out}.gated", stream * width, width) for stream in range(self.count)),
            *(Add(sums[stream], sums[stream - 1], f"{out}.{stream}") for stream in range(1, self.count)),
            Scale(out, sums[-1], share),
        )

    def around(self, out: str, x: str, block_input: str, block: Ops, names: NamesOf) -> Ops:
        """Runs a block on what it reads of the streams, and adds its result to each, times a gate from 0 to 2."""
        gains = self._gains(names(*_NORM))
        inject = self.model.file.linear(
            f"{out}.inject", f"{block_input}.normed", names("inject", "block_inject_weight"), self.count, self.width
        )
        return (
            *self.read(block_input, x, names),
            inject,
            *block,
            Scale(f"{out}.gates", inject.out, _filled(gains, 1, 1 / self.count)),
            Scale(f"{out}.doubled", block[-1].out, _filled(gains, 1, 2)),
            *self.repeat(f"{out}.copies", f"{out}.doubled"),
            Act(f"{out}.gated", f"{out}.gates", f"{out}.copies", "sigmoid"),
            Add(out, x, f"{out}.gated"),
        )

    def _gains(self, names: Names) -> Weight:
        """Reads a norm's weights, which llama.cpp takes as one vector or as a row for each stream."""
        file = self.model.file
        if file.has(names) and not file.is_vector(names):
            return file.floats(names, self.count, self.model.width)
        return file.vector(names, self.width)


def _filled(source: Weight, size: int, value: float) -> Weight:
    """Gives a constant vector that counts as `source` in the model's identity, so that a later graph may drop it."""
    rows = np.full((1, size), value, np.float32).view(np.uint8)
    return replace(source, type="F32", shape=(size,), row_order=None, recode=rows.__getitem__)
