"""How a case went, and the verdict on a group of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmsrv.backend.testing.conformance import MismatchError
from llmsrv.system.errors import UnsupportedOpError


class Outcome(NamedTuple):
    """Tells how a case went. With no error and no failure, the backend lacks an op of it."""

    error: float | None = None
    failure: str = ""


def outcome_of(run: Callable[..., float], *arguments: object, **named: object) -> Outcome:
    """Runs a case. Any error but a mismatch or a missing op is raised, since the device may be unusable after it."""
    try:
        return Outcome(run(*arguments, **named))
    except UnsupportedOpError:
        return Outcome()
    except MismatchError as error:
        return Outcome(failure=str(error))


def summary(outcomes: Sequence[Outcome]) -> tuple[str, str]:
    """Says how many passed, and gives the worst error or another verdict."""
    errors = [each.error for each in outcomes if each.error is not None]
    failed = sum(bool(each.failure) for each in outcomes)
    if not errors and not failed:
        return "", "the backend lacks its op"
    verdict = "FAILED" if failed else f"{max(errors):.0e}" if any(errors) else "exact"
    return f"{len(errors)} of {len(errors) + failed}", verdict
