"""What a model asks of the memory, beside its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from llmsrv.graph import Graph, KvFormat
from llmsrv.runtime.placement.sizing import OtherNeeds


@dataclass(frozen=True)
class Demand:
    ctx_size: int  # the pool's tokens, or 0 to have them chosen
    context: int  # the model's context length
    slots: int
    kv_format: KvFormat = field(default_factory=KvFormat)
    step_tokens: int = 512
    longest_image: int = 0  # in tokens, if a step must hold each whole
    reserved: Mapping[str, int] = field(default_factory=dict)  # bytes to leave free on this machine, by device name

    def other_needs(self, graph: Graph) -> OtherNeeds:
        return OtherNeeds(self.kv_format.sizes(graph), graph.window, self.slots, self.step_tokens, self.longest_image)
