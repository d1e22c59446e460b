"""The passes that turn a graph into a flat list of instructions, for every backend but the reference."""

from llmsrv.graph.passes.capabilities import Capabilities
from llmsrv.graph.passes.instructions import (
    GatedDeltaNet,
    Instruction,
    Matmul,
    MixtureOfExperts,
    Projection,
    ReadInput,
    ReplaceRows,
    RopeAttention,
    SelectRows,
)
from llmsrv.graph.passes.lower import Lowered, lower

__all__ = [
    "Capabilities",
    "GatedDeltaNet",
    "Instruction",
    "Lowered",
    "Matmul",
    "MixtureOfExperts",
    "Projection",
    "ReadInput",
    "ReplaceRows",
    "RopeAttention",
    "SelectRows",
    "lower",
]
