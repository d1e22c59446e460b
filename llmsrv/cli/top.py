"""`llmsrv top`: a server's slots and figures, live in a terminal."""

import argparse
import http.client
import os
import select
import signal
import socket
import ssl
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Meta, Struct
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from llmsrv.cli.subcommand import Parser
from llmsrv.cli.values import key_file
from llmsrv.errors import StartupError

_TIMEOUT_SECONDS = 5
_MOST_BYTES = 16 << 20
_HISTORY = 40
_LEAST_COLUMN = 56
_LEVELS = "▁▂▃▄▅▆▇█"
_COLOURS = {"writing": "green", "reading": "blue", "waiting": "yellow", "idle": "default", "empty": "dim"}

_Count = Annotated[int, Meta(ge=0)]


class SlotRow(Struct):
    id: int
    state: Literal["writing", "reading", "waiting", "idle", "empty"]
    n_tokens: _Count
    tokens_per_second: float
    n_shifts: _Count

    @property
    def busy(self) -> bool:
        return self.state not in ("idle", "empty")


class Totals(Struct):
    generated_tokens: _Count
    prompt_tokens: _Count
    cached_tokens: _Count
    shifts: _Count
    preemptions: _Count


class Pages(Struct):
    active: _Count
    idle: _Count
    free: _Count


class Overview(Struct):
    model: str
    n_ctx: Annotated[int, Meta(gt=0)]
    seconds: float
    n_queued: _Count
    pages: Pages
    totals: Totals
    slots: list[SlotRow]


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_TIMEOUT_SECONDS)
        self.sock.connect(self._path)


@dataclass
class _Source:
    address: str
    connection: http.client.HTTPConnection
    prefix: str
    key: str

    def read(self) -> Overview:
        headers = {"Authorization": b"Bearer " + os.fsencode(self.key)} if self.key else {}
        try:
            self.connection.request("GET", f"{self.prefix}/slots/overview", headers=headers)
            reply = self.connection.getresponse()
            body = reply.read(_MOST_BYTES)
        except ssl.SSLCertVerificationError as error:
            mend = "name its certificate with --cacert"
            raise StartupError(f"{self.address} is not trusted ({error.verify_message}); {mend}") from error
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or _printable(str(error))[:80]
            mend = "start the server, or check the address and whether it is http or https"
            raise StartupError(f"{self.address} does not answer ({cause}); {mend}") from error
        finally:
            self.connection.close()
        if reply.status == 401:
            problem = "refuses this key" if self.key else "needs a key"
            raise StartupError(f"{self.address} {problem}; give its key with --api-key or LLAMA_API_KEY")
        if reply.status == 501:
            raise StartupError(f"slot monitoring is off at {self.address}; start the server with --slots")
        if reply.status in (502, 503, 504):
            raise StartupError(f"{self.address} is loading its model or is not up yet; try again in a moment")
        try:
            return msgspec.json.decode(body, type=Overview)
        except msgspec.DecodeError as error:
            mend = "check the address, and add the server's --api-prefix to it"
            raise StartupError(f"{self.address} does not answer as llmsrv (HTTP {reply.status}); {mend}") from error


def _source(address: str, key: str, certificate: str | None) -> _Source:
    if not key.isprintable():
        raise StartupError("the key has a line break or an invisible character; paste it again")
    if "://" not in address and ".sock/" in f"{address}/":
        file, suffix, prefix = address.removeprefix("unix:").rpartition(".sock")
        return _Source(address, _UnixConnection(file + suffix), quote(prefix.rstrip("/")), key)
    whole = f"127.0.0.1:{address}" if address.isdecimal() else address
    try:
        parts = urlsplit(whole if "://" in whole else f"http://{whole}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError
        port = parts.port or ({"http": 80, "https": 443}[parts.scheme] if "://" in whole else 8080)
        connection = (
            http.client.HTTPSConnection(parts.hostname, port, timeout=_TIMEOUT_SECONDS, context=_trust(certificate))
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.hostname, port, timeout=_TIMEOUT_SECONDS)
        )
    except (ValueError, http.client.InvalidURL):
        raise StartupError(f"{address!r} is not a server's address; write it like http://127.0.0.1:8080") from None
    prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")  # clients are given the address with /v1
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return _Source(f"{parts.scheme}://{host}:{port}{prefix}", connection, prefix, key)


def _trust(certificate: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=certificate)
    except OSError as error:
        raise StartupError(f"--cacert: cannot use {certificate!r} ({error.strerror}); give a PEM file") from error


def _printable(text: str) -> str:
    """Another machine's text must not steer this terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


class Screen:
    def __init__(self, address: str) -> None:
        self.problem = ""
        self._address = address
        self._latest: Overview | None = None
        self._writing: deque[float] = deque(maxlen=_HISTORY)
        self._reading: deque[float] = deque(maxlen=_HISTORY)

    def add(self, now: Overview) -> None:
        before, self._latest, self.problem = self._latest, now, ""
        if before and (seconds := now.seconds - before.seconds) > 0:  # not across a restart
            self._writing.append(max(0, now.totals.generated_tokens - before.totals.generated_tokens) / seconds)
            self._reading.append(max(0, now.totals.prompt_tokens - before.totals.prompt_tokens) / seconds)

    def draw(self, width: int, height: int | None, *, plain: bool = False) -> Group:
        """With no height it shows every slot. `plain` keeps to ASCII."""
        now = self._latest
        lines = [Text.assemble(("llmsrv top  ", "bold"), _printable(now.model) + "  " if now else "", self._address)]
        if self.problem:
            lines += Text(self.problem, "red").wrap(Console(), width)
        if now:
            lines += [Text(), *self._figures(now, width, plain), Text()]
            lines += _slot_lines(now, width, height and height - len(lines) - 1, plain)
        if height:
            lines += [Text()] * (height - len(lines) - 1) + [Text("q quits", "dim")]
        for line in lines:
            line.truncate(width, overflow="crop")
        return Group(*lines)

    def _figures(self, now: Overview, width: int, plain: bool) -> Iterator[Text]:
        def line(label: str, *parts: str | Text) -> Text:
            return Text.assemble((f"{label:<9}", "bold"), *parts)

        totals, pages = now.totals, now.pages
        busy = sum(slot.busy for slot in now.slots)
        yield line("Slots", f"{busy} of {len(now.slots)} busy, {now.n_queued} queued")
        for label, rates, total in (
            ("Writing", self._writing, totals.generated_tokens),
            ("Reading", self._reading, totals.prompt_tokens),
        ):
            rate, chart = f"{rates[-1]:,.1f}" if rates else "-", "" if plain else _sparkline(rates)[40 - width :]
            yield line(label, f"{rate:>8} tok/s {total:>11,} in all  ", Text(chart, _COLOURS[label.lower()]))
        hits = totals.cached_tokens / max(1, totals.cached_tokens + totals.prompt_tokens)
        counts = f"{totals.shifts:,} shifts, {totals.preemptions:,} preemptions"
        yield line("Cache", f"{hits:.0%} of prompt tokens reused, {counts}")
        size = max(1, pages.active + pages.idle + pages.free)
        bar = _bar([(pages.active / size, "green"), (pages.idle / size, "default")], 20, plain)
        yield line("Pages", bar, f" {pages.active:,} active, {pages.idle:,} idle, {pages.free:,} free")


def _sparkline(values: Sequence[float]) -> str:
    top = max(values, default=0) or 1
    return "".join(_LEVELS[round(value / top * (len(_LEVELS) - 1))] for value in values)


def _bar(shares: list[tuple[float, str]], width: int, plain: bool) -> Text:
    bar = Text()
    for share, colour in shares:
        cells = max(1, round(share * width)) if share else 0
        bar.append(("#" if plain else "━") * min(cells, width - len(bar)), colour)
    return bar.append(("." if plain else "·") * (width - len(bar)), "dim")


def _slot_lines(now: Overview, width: int, height: int | None, plain: bool) -> list[Text]:
    """In as many columns as it takes and as fit. If they do not all fit, busy slots go first."""
    slots, rows = now.slots, max(1, height - 2 if height is not None else len(now.slots))
    columns = max(1, min(-(-len(slots) // rows), (width + 3) // (_LEAST_COLUMN + 3)))
    ranked = sorted(slots, key=lambda slot: (not slot.busy, slot.state == "empty", slot.id))
    shown, hidden = sorted(ranked[: rows * columns], key=lambda slot: slot.id), ranked[rows * columns :]
    fill = max(4, min(60, (width + 3) // columns - 3 - 38))

    def row(slot: SlotRow) -> Text:
        colour, speed = _COLOURS[slot.state], f"{slot.tokens_per_second:.1f}" if slot.tokens_per_second else "-"
        figures = f" {slot.n_tokens:>7,} {speed:>8} {slot.n_shifts:>6}"
        bar = _bar([(slot.n_tokens / now.n_ctx, colour)], fill, plain)
        return Text.assemble(f"{slot.id:>4} ", (f"{slot.state:<9}", colour), bar, (figures, "" if slot.busy else "dim"))

    title = f"FILL OF {now.n_ctx:,}" if fill >= 16 else "FILL"
    header = Text(f"SLOT {'STATE':<9}{title:<{fill}} {'TOKENS':>7} {'TOK/S':>8} {'SHIFTS':>6}", "bold")
    gap, rows = Text("   "), -(-len(shown) // columns)
    lines = [gap.join([header] * columns), *(gap.join(map(row, shown[first::rows])) for first in range(rows))]
    if hidden:
        lines.append(Text(f"and {len(hidden)} more, {sum(slot.busy for slot in hidden)} of them busy", "dim"))
    return lines


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(prog="llmsrv top", description="Watch a server's slots.", allow_abbrev=False)
    add = parser.add_argument
    add("address", nargs="?", default="8080", help="a URL, HOST:PORT, a port or a .sock file (127.0.0.1:8080)")
    add("--api-key", metavar="KEY", default=os.environ.get("LLAMA_API_KEY", "").split(",")[0], help="[LLAMA_API_KEY]")
    add("--api-key-file", metavar="FILE", help="use this file's first key")
    add("--cacert", metavar="FILE", help="trust this PEM certificate")
    add("-i", "--interval", metavar="SECONDS", type=float, default=1.0, help="between two looks (1)")
    add("--once", action="store_true", help="print every slot once, as when the output is not a terminal")
    options = parser.parse_args(arguments)
    if not 0.1 <= options.interval <= 3600:
        raise StartupError(f"--interval is {options.interval:g}; give 0.1 to 3600 seconds")
    if options.api_key_file:
        try:
            options.api_key = key_file(options.api_key_file)[0]
        except ValueError as error:
            raise StartupError(f"--api-key-file: {error}") from error
    return options


@contextmanager
def _single_keys() -> Iterator[list[int]]:
    """The descriptors on which a key arrives without Enter."""
    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _watch(source: _Source, screen: Screen, console: Console, interval: float) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with _single_keys() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(screen.draw(*console.size, plain=console.options.ascii_only), refresh=True)
            due = time.monotonic() + interval
            while select.select(keys, [], [], max(0, due - time.monotonic()))[0]:
                if os.read(0, 1) in (b"q", b"Q", b""):
                    return
            try:
                screen.add(source.read())
            except StartupError as error:
                screen.problem = str(error)


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    source = _source(options.address.strip(), options.api_key.strip(), options.cacert)
    screen, console = Screen(source.address), Console(highlight=False)
    with suppress(KeyboardInterrupt):
        screen.add(source.read())
        if sys.stdout.isatty() and not console.is_dumb_terminal and not options.once:
            _watch(source, screen, console, options.interval)
        else:
            time.sleep(options.interval)  # a rate takes two looks
            screen.add(source.read())
            console.print(screen.draw(console.width, None, plain=console.options.ascii_only))
