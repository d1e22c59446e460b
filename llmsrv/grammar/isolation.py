"""Runs the work that a client's schema or grammar can make endless in a helper process.

Neither llguidance's compiler nor a backtracking pattern has a bound on its time or memory.
"""

from llmsrv.system.helper_pool import HelperPool, Outcome

MOST_BYTES = 256 << 20

_MODULES = {
    "compile_problem": "llmsrv.grammar.compiler",
    "compile_only": "llmsrv.grammar.compiler",
    "bad_pattern": "llmsrv.grammar.schema.validation",
    "fault_in": "llmsrv.grammar.schema.validation",
}
_HELPERS = HelperPool("check a schema or grammar", most=16, most_idle=2, most_frames=20_000)


def run_isolated(job: str, *arguments: object, seconds: float) -> Outcome:
    """Runs one of the jobs above, and blocks. Raises OverLimitError if it takes too much time or memory."""
    return _HELPERS.run(f"{_MODULES[job]}:{job}", *arguments, seconds=seconds, most_bytes=MOST_BYTES)
