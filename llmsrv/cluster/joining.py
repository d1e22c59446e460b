"""`llmsrv worker`: joins the front, lends it a Ray node, and starts over whenever either is lost."""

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
    Answer,
    Greeting,
    Knock,
    Line,
    LineError,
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
    """The token is read anew for each try, so that a refused worker can be mended while it runs."""
    front, said = f"{host}:{port}", None
    while True:
        try:
            with _connect(host, port) as connection:
                line, address = Line(connection), connection.getsockname()[0]
                answer = _knock(line, front, read_token(), address, options)
                log.info("joined   %s", front)
                said = None
                order = NodeOrder(address, answer.ray_address, answer.ray_token, answer.ray_credentials)
                _lend_node(line, order, answer)
        except LineError as error:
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
        hint = f"; its port is {USUAL_PORT} unless it has --rpc-listen" * (port != USUAL_PORT)
        raise _NotJoinedError(f"waiting for the front at {host}:{port} ({cause}){hint}", logging.INFO) from error


def _knock(line: Line, front: str, token: str, address: str, options: StageOptions) -> Answer:
    """The front speaks first, and shows its certificate first, so no other program is sent anything of the token's."""
    try:
        greeting = line.expect(Greeting)
    except LineError as error:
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
        line.start_tls(tls.context(own, own.authority, is_server=False))
        line.send(Knock(own_identity(), socket.gethostname(), address, asdict(options)))
        answer = line.expect(Answer)
    except ssl.SSLCertVerificationError as error:
        raise _NotJoinedError(f"this worker cannot join {front}: {WRONG_TOKEN}, or check --join") from error
    except (LineError, OSError) as error:
        raise _NotJoinedError(f"{front} did not answer ({error}); trying again", logging.WARNING) from error
    if answer.refusal:
        raise _NotJoinedError(f"{front} refused this worker: {answer.refusal}")
    return answer


def _lend_node(line: Line, order: NodeOrder, answer: Answer) -> None:
    node, causes = Child("node", order), list[str]()

    def watch() -> None:
        try:
            line.send(Note(node.started().node_id))
            node.pipe.poll(None)
            causes.append("Ray stopped on this machine")
        except (RayError, LineError) as error:
            causes.append(str(error))
        line.close()

    Thread(target=watch, daemon=True).start()
    try:
        while True:
            # The front answers each beat, so that neither side needs a clock of its own.
            line.send()
            while note := line.receive(Note, answer.silence_seconds):
                log.info("%s", note.text)
            node.note_family()
            time.sleep(BEAT_SECONDS)
    except LineError as error:
        raise LineError(causes[0] if causes else error) from error
    finally:
        node.stop()
