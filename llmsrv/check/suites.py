"""Runs a list of cases in several processes, and writes how they went. After a fault, a new process takes the rest."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llmsrv.check.document import Document
from llmsrv.check.isolation import Job, JobError, OutOfTimeError
from llmsrv.check.outcomes import Outcome, summary

Cases = Callable[[Sequence[int]], Iterator[Outcome]]  # runs those with these numbers; it must be picklable

_PATIENCE = 75  # seconds for one case, which may have many kernels to compile


def run_cases(cases: Cases, numbers: Sequence[int], processes: int, deadline: float) -> dict[int, Outcome]:
    """Gives the outcome of each case that was reached by the deadline."""
    outcomes: dict[int, Outcome] = {}

    def run_share(left: list[int]) -> None:
        while left and time.monotonic() < deadline:
            with Job(partial(cases, tuple(left))) as job:
                try:
                    for outcome in job.results(deadline, _PATIENCE):
                        outcomes[left.pop(0)] = outcome
                except JobError as error:
                    outcomes.update({left.pop(0): Outcome(failure=str(error))} if left else {})
                except OutOfTimeError:
                    return

    threads = ThreadPoolExecutor(processes)
    try:
        list(threads.map(run_share, [list(numbers[first::processes]) for first in range(processes)]))
    finally:
        deadline = 0  # after Ctrl-C, no thread starts another process
        threads.shutdown(wait=False)
    return outcomes


def write_outcomes(document: Document, names: dict[int, tuple[str, str]], outcomes: dict[int, Outcome]) -> None:
    """Writes a row for each group of cases. `names` has each case's group and name."""
    groups: dict[str, list[Outcome]] = defaultdict(list)
    for number, outcome in sorted(outcomes.items()):
        groups[names[number][0]].append(outcome)
    document.table(("Cases", "Passed", "Worst error"), ((name, *summary(own)) for name, own in groups.items()))
    document.fail(*(f"{names[number][1]}: {each.failure}" for number, each in sorted(outcomes.items()) if each.failure))
    if missed := len(names) - len(outcomes):
        document.leave_unfinished(
            f"{missed} of {len(names)} cases. Compiled kernels are kept, so a second run gets further."
        )
