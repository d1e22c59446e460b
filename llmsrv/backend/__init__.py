"""The interface to whatever runs a graph. A backend imports only this package, `graph` and `system`."""

from llmsrv.backend.batch import PAGE_TOKENS, Batch, Move, Scores, Span, StepResult, Want, cells_of
from llmsrv.backend.protocols import Backend, Device, FinishedStep, PendingStep, Runner, RunnerOptions
from llmsrv.system.errors import BackendError

__all__ = [
    "PAGE_TOKENS",
    "Backend",
    "BackendError",
    "Batch",
    "Device",
    "FinishedStep",
    "Move",
    "PendingStep",
    "Runner",
    "RunnerOptions",
    "Scores",
    "Span",
    "StepResult",
    "Want",
    "cells_of",
]
