"""Starts Ray on the front, either as a cluster of its own that workers join, or as a driver in an existing one."""

import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from llmsrv.cluster import shared_token
from llmsrv.cluster.admission import Admission, RayKeys
from llmsrv.cluster.calls import StageOptions
from llmsrv.cluster.child_pipe import NodeOrder
from llmsrv.cluster.children import RayError
from llmsrv.cluster.control_socket import USUAL_PORT
from llmsrv.cluster.node_sources import LOCAL, ExistingCluster, NodeSource, RestartingLink
from llmsrv.system.errors import StartupError

log = logging.getLogger("llmsrv.cluster")

_LOOPBACK = "127.0.0.1"


def use_existing_cluster(names: Sequence[str], options: StageOptions, *, address: str, token: str | None) -> NodeSource:
    """Connects to the Ray cluster at this address. Every worker takes these options."""
    log.info("cluster  %s, waiting for its nodes %s", address, ", ".join(names))
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        log.warning("that cluster's own links, which carry its token, are plain; give it and llmsrv RAY_USE_TLS")
    try:
        return ExistingCluster(RestartingLink(NodeOrder(None, address, token)), names, options)
    except RayError as error:
        raise StartupError(
            f"{error}. Run llmsrv on a node of the cluster at {address}, with its token in --rpc-token"
        ) from error


def start_own_cluster(
    names: Sequence[str],
    local_options: StageOptions,
    *,
    listen: tuple[str, int | None] | None,
    given_token: str | None,
    silence_seconds: float,
) -> NodeSource:
    """Starts Ray's head node, listens for workers, and shows the command that makes one join."""
    host, port = listen or ("", None)
    with ExitStack() as on_failure:
        listener = _listen(host or _address_facing(names), USUAL_PORT if port is None else port)
        on_failure.callback(listener.close)
        address, port = listener.getsockname()
        token = given_token or shared_token.own_token()
        if awaited := [name for name in names if name != LOCAL]:
            log.info("cluster  waiting for %s; start each with this command:", ", ".join(awaited))
            _show_join_command(f"llmsrv worker --join {address}:{port}", token, is_own=not given_token)
        keys = RayKeys()
        try:
            ray = RestartingLink(keys.head_order(address))
        except RayError as error:
            raise StartupError(str(error)) from error
        on_failure.callback(ray.close)
        admission = Admission(listener, ray, keys, names, token, silence_seconds, local_options)
        on_failure.pop_all()
    return admission


def _show_join_command(command: str, token: str, *, is_own: bool) -> None:
    """Shows the token only on a terminal, and never in a log, since its holder can run code on every machine."""
    if is_own and sys.stderr.isatty():
        print(f"\n    {shared_token.VARIABLE}={token} {command}\n", file=sys.stderr, flush=True)
    else:
        log.info("         %s --rpc-token-file FILE", command)
        log.info("         where FILE %s", f"is a copy of {shared_token.token_path()}" if is_own else "has the token")


def _address_facing(names: Sequence[str]) -> str:
    """Finds this machine's address on the way to the workers. It is loopback if they are all on this machine."""
    for name in (each for each in names if each != LOCAL):
        try:
            if not ipaddress.ip_address(address := socket.gethostbyname(name)).is_loopback:
                with socket.socket(type=socket.SOCK_DGRAM) as probe:
                    probe.connect((address, USUAL_PORT))  # asks the routing table, and sends nothing
                    return str(probe.getsockname()[0])
        except (OSError, UnicodeError) as error:
            raise StartupError(
                f"cannot find the way to {name!r} ({getattr(error, 'strerror', error)}); check --rpc, or give "
                "--rpc-listen the address at which workers reach this machine"
            ) from error
    return _LOOPBACK


def _listen(host: str, port: int) -> socket.socket:
    try:
        if ipaddress.ip_address(address := socket.gethostbyname(host)).is_unspecified:
            raise StartupError("Ray needs one address; give --rpc-listen the one at which workers reach this machine")
        return socket.create_server((address, port))
    except (OSError, UnicodeError) as error:
        # create_server adds the address to the system's words.
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(f"cannot listen for workers on {host}:{port} ({cause}); change --rpc-listen") from error
