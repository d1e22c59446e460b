"""The rendering process: a JSON text on each line in, and a JSON answer on each line out."""

import json
import signal
import sys
import time

from llmsrv.http.ui.markdown import render

_MOST_CPU_SECONDS = 3


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the server has gone
    for line in sys.stdin.buffer:
        # The timer's signal ends the process, even inside a regular expression.
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        started = time.process_time()
        try:
            answer = [*render(json.loads(line)), time.process_time() - started]
        except RecursionError:
            answer = None
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
