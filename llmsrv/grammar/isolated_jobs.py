"""The process that `isolation` starts: a job on each line in, and its outcome on each line out."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

_STACK_BYTES = 2**28  # half of what the server compiles on, so that what fits here fits there
_MOST_FRAMES = 20_000
_MODULES = {
    "compile_problem": "llmsrv.grammar.compiler",
    "compile_only": "llmsrv.grammar.compiler",
    "bad_pattern": "llmsrv.grammar.schema.validation",
    "fault_in": "llmsrv.grammar.schema.validation",
}


def _serve() -> None:
    try:
        for line in sys.stdin.buffer:
            name, arguments, seconds = json.loads(line)
            job: Callable[..., Any] = getattr(import_module(_MODULES[name]), name)
            # The timer's signal ends the process, even inside native code.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            started = time.process_time()
            result = job(*arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps([result, time.process_time() - started]), flush=True)
    except BaseException:  # a panic in Rust is no Exception
        traceback.print_exc()
        os._exit(1)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the server has gone
    sys.setrecursionlimit(_MOST_FRAMES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()


if __name__ == "__main__":
    main()
