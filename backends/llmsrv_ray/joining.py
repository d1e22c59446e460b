"""`llmsrv worker`: joins the front, lends it a Ray node, and starts over whenever either is lost."""

import logging
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from threading import Thread
from typing import NoReturn

from llmsrv_ray.children import Child, NodeOrder, RayError
from llmsrv_ray.identity import own_identity
from llmsrv_ray.lifeline import (
    BEAT_SECONDS,
    USUAL_PORT,
    Answer,
    Greeting,
    Knock,
    Line,
    LineError,
    Note,
    proof,
    proves,
)
from llmsrv_ray.stage import StageOptions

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
                line, token = Line(connection), read_token()
                answer = _knock(line, front, token, options)
                log.info("joined   %s", front)
                said = None
                _lend_node(line, NodeOrder(connection.getsockname()[0], answer.ray_address, token), answer)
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


def _knock(line: Line, front: str, token: str, options: StageOptions) -> Answer:
    """The front speaks first, so nothing is ever sent to another program."""
    try:
        greeting = line.expect(Greeting)
    except LineError as error:
        raise _NotJoinedError(
            f"{front} did not greet as llmsrv's front does ({error}). It may be llama.cpp's rpc-server or an HTTP "
            "port; use the join command that `llmsrv -m MODEL --rpc HOST,...` prints there"
        ) from error
    challenge = secrets.token_hex(16)
    ours = proof(token, "worker", greeting, challenge)
    try:
        line.send(Knock(challenge, ours, own_identity(), socket.gethostname(), asdict(options)))
        answer = line.expect(Answer)
    except LineError as error:
        raise _NotJoinedError(f"{front} did not answer ({error}); trying again", logging.WARNING) from error
    if answer.refusal:
        raise _NotJoinedError(f"{front} refused this worker: {answer.refusal}")
    if not proves(answer.proof, proof(token, "front", greeting, challenge)):
        raise _NotJoinedError(f"{front} does not have this worker's token; check --join")
    return answer


def _lend_node(line: Line, order: NodeOrder, answer: Answer) -> None:
    node, causes = Child("node", order), list[str]()

    def watch() -> None:
        try:
            line.send(Note(node.started()))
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
