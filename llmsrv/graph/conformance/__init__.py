"""Any backend against the NumPy reference, op by op and then whole. The tests and `llmsrv check` both run these."""

from llmsrv.graph.conformance import arithmetic, attention, experts, overflow, recurrent, whole
from llmsrv.graph.conformance.trial import Case, MismatchError, Trial

CASES: list[Case] = [
    *arithmetic.cases,
    *attention.cases,
    *experts.cases,
    *recurrent.cases,
    *whole.cases,
    *overflow.cases,
]

__all__ = ["CASES", "Case", "MismatchError", "Trial"]
