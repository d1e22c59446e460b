"""Jobs for the report's processes, which find them by this module's name."""

import os
import signal
import time

from llmsrv.check.outcomes import Outcome
from llmsrv.runtime.placement.devices import Target


def emulated_target():
    from tests.cuda.emulated import emulated_backend

    backend = emulated_backend()
    return Target(backend, backend.devices()[0])


def faulty_cases(numbers):
    for number in numbers:
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 3:
            raise RuntimeError("illegal address")
        yield Outcome(0.5)


def sleeper(seconds):
    yield os.getpid()
    time.sleep(seconds)
