"""From --rpc and its companions to a model that is loaded on the workers."""

import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Callable

from llmsrv.cli.settings import Settings
from llmsrv.cluster import shared_token
from llmsrv.cluster.admission import Door, RayKeys
from llmsrv.cluster.calls import StageOptions
from llmsrv.cluster.child_pipe import NodeOrder
from llmsrv.cluster.children import RayError
from llmsrv.cluster.control_socket import USUAL_PORT
from llmsrv.cluster.identity import own_identity
from llmsrv.cluster.node_sources import LOCAL, ExistingCluster, Hub, Ray
from llmsrv.cluster.runner import Cluster
from llmsrv.graph import Graph, KvFormat
from llmsrv.runtime.placement import sizing
from llmsrv.runtime.placement.cluster_plan import ClusterPlanner
from llmsrv.runtime.placement.local import Placed
from llmsrv.system.errors import StartupError

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


def check_cluster_flags(settings: Settings) -> None:
    own_identity()  # which needs Ray
    count, devices = len(settings.rpc), settings.devices or ()
    for wrong, message in (
        (
            settings.tensor_split and (len(settings.tensor_split) != count or not any(settings.tensor_split)),
            f"-ts needs one share for each of the {count} workers in --rpc, and not all of them 0",
        ),
        (len(settings.mem) not in (0, 1, count), f"--mem needs one size for all workers, or {count}: one for each"),
        (len(devices) > 1, "a worker has one device; give --device one, and start a worker for each of the others"),
        (settings.ray_address and settings.rpc_listen, "--rpc-listen is for llmsrv's own cluster; leave it out"),
        (
            (settings.backend or devices) and not settings.ray_address and LOCAL not in settings.rpc,
            "with --rpc the front computes no layers; give --backend and --device to each `llmsrv worker`",
        ),
    ):
        if wrong:
            raise StartupError(message)


def place_on_cluster(
    graph: Graph,
    settings: Settings,
    on_wait: Callable[[str], None],
    *,
    context: int,
    slots: int,
    kv_format: KvFormat,
    step_tokens: int,
) -> Placed:
    names = settings.rpc
    if settings.gpu_layers is not None and settings.gpu_layers < len(graph.layers):
        raise StartupError(
            f"with --rpc, workers hold every layer; leave out -ngl, and add `{LOCAL}` to use this machine"
        )
    planner = ClusterPlanner(
        graph,
        names,
        shares=settings.tensor_split,
        caps=[size << 20 for size in settings.mem] * (len(names) if len(settings.mem) == 1 else 1),
        ctx_size=settings.ctx_size,
        context=context,
        kv_format=kv_format,
        needs=sizing.OtherNeeds(kv_format.sizes(graph), graph.window, slots, step_tokens),
    )
    device = settings.devices[0] if settings.devices else None
    options = StageOptions(
        settings.backend, "CPU" if device == "none" else device, settings.threads if settings.threads > 0 else None
    )
    hub = (_existing_cluster if settings.ray_address else _own_cluster)(settings, options)
    cluster = Cluster(graph, hub, names, planner, settings.rpc_timeout, on_wait)
    return Placed(cluster, planner.pages, planner.other_pools, tuple(cluster.lines()), ())


def _existing_cluster(settings: Settings, options: StageOptions) -> Hub:
    log.info("cluster  %s, waiting for its nodes %s", settings.ray_address, ", ".join(settings.rpc))
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        log.warning("that cluster's own links, which carry its token, are plain; give it and llmsrv RAY_USE_TLS")
    try:
        return ExistingCluster(Ray(NodeOrder(None, settings.ray_address, settings.rpc_token)), settings.rpc, options)
    except RayError as error:
        raise StartupError(
            f"{error}. Run llmsrv on a node of the cluster at {settings.ray_address}, with its token in --rpc-token"
        ) from error


def _own_cluster(settings: Settings, options: StageOptions) -> Hub:
    host, port = settings.rpc_listen or ("", None)
    listener = _listen(host or _address_facing(settings.rpc), USUAL_PORT if port is None else port)
    address, port = listener.getsockname()
    token = settings.rpc_token or shared_token.own_token()
    if awaited := [name for name in settings.rpc if name != LOCAL]:
        log.info("cluster  waiting for %s; start each with this command:", ", ".join(awaited))
        _show_join_command(f"llmsrv worker --join {address}:{port}", token, is_own=not settings.rpc_token)
    keys = RayKeys()
    try:
        ray = Ray(keys.head_order(address))
    except RayError as error:
        raise StartupError(str(error)) from error
    return Door(listener, ray, keys, settings.rpc, token, settings.rpc_timeout, options)


def _show_join_command(command: str, token: str, *, is_own: bool) -> None:
    """The token lets its holder run code on every machine, so it goes to a terminal, and never to a log."""
    if is_own and sys.stderr.isatty():
        print(f"\n    {shared_token.VARIABLE}={token} {command}\n", file=sys.stderr, flush=True)
    else:
        log.info("         %s --rpc-token-file FILE", command)
        log.info("         where FILE %s", f"is a copy of {shared_token.token_path()}" if is_own else "has the token")


def _address_facing(names: tuple[str, ...]) -> str:
    """Loopback, unless a worker is on another machine."""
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
