"""Joins the front for `llmsrv worker`, lends it a Ray node, and starts over whenever either is lost."""

import logging
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import asdict
from threading import Thread
from typing import NoReturn

import llmsrv
from llmsrv.cluster import tls
from llmsrv.cluster.calls import StageOptions
from llmsrv.cluster.certificates import token_authority
from llmsrv.cluster.child_pipe import NodeOrder
from llmsrv.cluster.children import Child, RayError
from llmsrv.cluster.control_socket import (
    BEAT_SECONDS,
    USUAL_PORT,
    WRONG_TOKEN,
    ControlSocket,
    ControlSocketError,
    Greeting,
    JoinAnswer,
    JoinRequest,
    Note,
)
from llmsrv.cluster.identity import own_identity

log = logging.getLogger("llmsrv.cluster")

_RETRY_SECONDS = 1
_CONNECT_SECONDS = 3


class _NotJoinedError(Exception):
    def __init__(self, message: str, level: int = logging.ERROR) -> None:
        super().__init__(message)
        self.level = level


def work_for(host: str, port: int, read_token: Callable[[], str], options: StageOptions) -> NoReturn:
    """Works for ever. It reads the token anew for each try, so that a wrong one can be replaced while it runs."""
    front, said = f"{host}:{port}", None
    while True:
        try:
            with _connect(host, port) as connection:
                control, address = ControlSocket(connection), connection.getsockname()[0]
                answer = _ask_to_join(control, front, read_token(), address, options)
                log.info("joined   %s", front)
                said = None
                order = NodeOrder(address, answer.ray_address, answer.ray_token, answer.ray_credentials)
                _lend_node(control, order, answer)
        except ControlSocketError as error:
            log.warning("left %s, since %s; the memory is free again", front, error)
        except _NotJoinedError as error:
            if said != (said := str(error)):
                log.log(error.level, "%s", said)
        time.sleep(_RETRY_SECONDS)


def _connect(host: str, port: int) -> socket.socket:
    try:
        return socket.create_connection((socket.gethostbyname(host), port), _CONNECT_SECONDS)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        hint = f"; its port is {USUAL_PORT} unless it has --rpc-listen" if port != USUAL_PORT else ""
        raise _NotJoinedError(f"waiting for the front at {host}:{port} ({cause}){hint}", logging.INFO) from error


def _ask_to_join(control: ControlSocket, front: str, token: str, address: str, options: StageOptions) -> JoinAnswer:
    """Shakes hands with the front, and gives its answer if that admits this worker.

    The front speaks first, and shows its certificate first, so no other program is sent anything of the token's.
    """
    try:
        greeting = control.expect(Greeting)
    except ControlSocketError as error:
        raise _NotJoinedError(
            f"{front} did not greet as llmsrv's front does ({error}). It may be llama.cpp's rpc-server or an HTTP "
            "port; use the join command that `llmsrv -m MODEL --rpc HOST,...` prints there"
        ) from error
    if not greeting.tls:
        raise _NotJoinedError(
            f"the llmsrv at {front} is too old to encrypt; install this worker's, {llmsrv.__version__}, on both"
        )
    own = token_authority(token, bytes.fromhex(greeting.llmsrv_front)).issue()
    try:
        control.start_tls(tls.context(own, own.authority, is_server=False))
        control.send(JoinRequest(own_identity(), socket.gethostname(), address, asdict(options)))
        answer = control.expect(JoinAnswer)
    except ssl.SSLCertVerificationError as error:
        raise _NotJoinedError(f"this worker cannot join {front}: {WRONG_TOKEN}, or check --join") from error
    except (ControlSocketError, OSError) as error:
        raise _NotJoinedError(f"{front} did not answer ({error}); trying again", logging.WARNING) from error
    if answer.refusal:
        raise _NotJoinedError(f"{front} refused this worker: {answer.refusal}")
    return answer


def _lend_node(control: ControlSocket, order: NodeOrder, answer: JoinAnswer) -> None:
    node, causes = Child("node", order), list[str]()

    def watch() -> None:
        try:
            control.send(Note(node.started().node_id))
            node.pipe.poll(None)
            causes.append("Ray stopped on this machine")
        except (RayError, ControlSocketError) as error:
            causes.append(str(error))
        control.shut()

    Thread(target=watch, daemon=True).start()
    try:
        while True:
            # The front answers each beat, so that neither side needs a clock of its own.
            control.send()
            while note := control.receive(Note, answer.silence_seconds):
                log.info("%s", note.text)
            node.note_family()
            time.sleep(BEAT_SECONDS)
    except ControlSocketError as error:
        raise ControlSocketError(causes[0] if causes else error) from error
    finally:
        node.stop()
