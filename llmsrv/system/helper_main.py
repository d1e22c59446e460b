"""The program of a helper process, which runs the jobs that `helper_pool` sends. It imports little, to start fast."""

import os
import pickle
import resource
import signal
import sys
import threading
import time
from importlib import import_module
from typing import BinaryIO

_STACK_BYTES = 2**28  # half of what the server compiles grammars on, so that what fits here fits there
_BUFFER_BYTES = 1 << 18


def _run_next_job(jobs: BinaryIO, replies: BinaryIO) -> None:
    """Replies with the result and the processor time, or with None if the job ran out of memory or stack."""
    name, arguments, seconds = pickle.load(jobs)
    module, _, function = name.partition(":")
    job = getattr(import_module(module), function)
    # The timer's signal ends the process, even inside native code.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    started = time.process_time()
    try:
        reply = job(*arguments), time.process_time() - started
    except (MemoryError, RecursionError):
        reply = None
    signal.setitimer(signal.ITIMER_PROF, 0)
    del arguments  # before the server measures this process
    pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
    replies.flush()


def _serve(descriptor: int, first_module: str) -> None:
    with open(descriptor, "rb", _BUFFER_BYTES) as jobs, open(descriptor, "wb", _BUFFER_BYTES, closefd=False) as replies:
        try:
            if first_module:
                import_module(first_module)
            while True:
                _run_next_job(jobs, replies)
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            pass  # the server has gone
        except BaseException as error:  # a panic in Rust is no Exception
            import traceback

            # This goes to the server's log, and the error's message could quote a prompt.
            print(f"a helper process failed with {type(error).__name__} at:", file=sys.stderr)
            traceback.print_tb(error.__traceback__)
        finally:
            os._exit(1)


def main() -> None:
    descriptor, most_frames, first_module = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold prompts
    sys.setrecursionlimit(int(most_frames))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(int(descriptor), first_module)).start()
    # Nothing is ever written here, so this returns when the server ends, however it ends, even during a job.
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
