"""The `llmsrv` command."""

import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

import anyio

from llmsrv.cli.logs import start_logging
from llmsrv.cli.parse import Answered, parse_settings
from llmsrv.cli.serve import serve
from llmsrv.cli.sizing import size_text
from llmsrv.errors import StartupError
from llmsrv.graph.backend import BackendError, backend_names, load_backend


def main() -> NoReturn:
    try:
        settings = parse_settings(sys.argv[1:], os.environ)
        start_logging(settings)
        if settings.list_devices:
            _list_devices()
        else:
            anyio.run(serve, settings, _leave)
    except Answered as answer:
        with suppress(BrokenPipeError):
            print(answer, flush=True)
    except StartupError as error:
        _leave(error)
    _leave(None)


def _leave(error: Exception | None) -> NoReturn:
    """Exits at once. An orderly exit would wait for a download, a long step or a client that has stopped reading."""
    if isinstance(error, StartupError | BackendError):
        print(f"llmsrv: {error}", file=sys.stderr)
    elif error:
        traceback.print_exception(error)
    with suppress(OSError):
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(1 if error else 0)


def _list_devices() -> None:
    for name in backend_names():
        try:
            lines = [
                f"{each.name}: {each.description} ({size_text(each.total_bytes)}, {size_text(each.free_bytes)} free)"
                for each in load_backend(name).devices()
            ]
        except BackendError as error:
            lines = [str(error)]
        print(f"--backend {name}", *(lines or ["no devices"]), sep="\n  ")
