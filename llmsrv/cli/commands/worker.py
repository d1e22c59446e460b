"""Reads the flags of `llmsrv worker`, and starts it."""

import argparse
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from llmsrv.cli import values
from llmsrv.cli.logs import start_logging
from llmsrv.cli.settings import LogSettings
from llmsrv.cli.subcommand import Parser, checked
from llmsrv.cluster import shared_token
from llmsrv.cluster.calls import USUAL_CACHE_MIB, StageOptions
from llmsrv.cluster.identity import own_identity
from llmsrv.system.errors import StartupError
from llmsrv.system.folders import cache_folder
from llmsrv.system.units import size_text

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> NoReturn:
    given = _parse(arguments)
    start_logging(LogSettings(log_file=given.log_file, log_format=given.log_format))
    own_identity()  # which needs Ray
    # These need the cluster extra, and --help and shell completion must work without it.
    from llmsrv.cluster.control_socket import USUAL_PORT
    from llmsrv.cluster.joining import work_for

    host, port = given.join
    if not host:
        raise StartupError("--join lacks the front's host; use the join command that the front prints")
    if given.model and not given.model.exists():
        raise StartupError(f"{str(given.model)!r} does not exist; check -m, or leave it out to have the layers sent")
    if given.cache_path:
        _check_writable(given.cache_path)
    options = StageOptions(
        backend=given.backend,
        device="CPU" if given.device == "none" else given.device,
        threads=given.threads if given.threads > 0 else None,
        memory=given.mem and given.mem << 20,
        model=given.model and str(given.model.absolute()),
        cache_path=str((given.cache_path or cache_folder()).absolute()),
        cache_size=given.cache_size << 20,
    )
    read_token = _token_reader(given.rpc_token, given.rpc_token_file)
    _describe_devices(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    work_for(host, port or USUAL_PORT, read_token, options)


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(f"cannot write to {str(folder)!r} ({error.strerror}); give another --cache-path") from error


def _token_reader(token: str | None, path: Path | None) -> Callable[[], str]:
    if not path and (fixed := token or os.environ.get(shared_token.VARIABLE, "").strip()):
        return lambda: fixed
    path = path or shared_token.token_path()
    if path == shared_token.token_path() and not path.exists():
        raise StartupError(f"a worker needs the front's token; give --rpc-token-file, or set {shared_token.VARIABLE}")
    latest = shared_token.read_token(path)

    def read() -> str:
        nonlocal latest
        with suppress(StartupError):  # it may be in the middle of being replaced
            latest = shared_token.read_token(path)
        return latest

    return read


def _describe_devices(options: StageOptions) -> None:
    from llmsrv.cluster.stage import find_device

    backend, device = find_device(options)
    log.info("device   %s: %s (%s free)", device.name, device.description, size_text(device.free_bytes))
    if not options.device and (others := [each.name for each in backend.devices() if each.name != device.name]):
        log.warning("not using %s; start a worker for each, with --device", ", ".join(others))


def _parse(arguments: list[str]) -> argparse.Namespace:
    if {"-H", "--host", "-p", "--port"} & set(arguments):
        raise StartupError(
            "a worker takes no address of its own, but joins the front; start `llmsrv -m MODEL --rpc HOST,...` there, "
            "and use the join command that it prints"
        )
    return parser().parse_args(arguments)


def parser() -> Parser:
    parser = Parser(prog="llmsrv worker", description="Hold some layers for `llmsrv --rpc`.", allow_abbrev=False)
    path, mib = checked(values.path), checked(values.count(1))
    add = parser.add_argument
    add("--join", metavar="HOST:PORT", required=True, type=checked(values.address), help="as the front prints it")
    token = parser.add_mutually_exclusive_group()
    token.add_argument("--rpc-token", metavar="TOKEN", type=checked(values.token), help=f"[{shared_token.VARIABLE}]")
    token.add_argument("--rpc-token-file", metavar="FILE", type=path, help="the same, from a file")
    add("-m", "--model", metavar="PATH", type=path, help="this machine's copy of the model (the front's path)")
    add("--mem", metavar="MIB", type=mib, help="use at most this much (what is free)")
    add("--backend", metavar="NAME", help="what computes the layers (the fastest installed)")
    add("-dev", "--device", metavar="NAME", help="one of `llmsrv --list-devices` (the first)")
    add("-t", "--threads", metavar="N", type=checked(values.count(-1, 1024)), default=-1, help="(the physical cores)")
    add("--cache-path", metavar="DIR", type=path, help="for the weights that it is sent (~/.cache/llmsrv)")
    add("--cache-size", metavar="MIB", type=mib, default=USUAL_CACHE_MIB, help=f"its cap ({USUAL_CACHE_MIB})")
    add("--log-file", metavar="FILE", type=path, help="append the log to this file too")
    add("--log-format", choices=("text", "json"), default="text", help="(text)")
    return parser
