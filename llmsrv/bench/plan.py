"""Describes what to measure, as plain data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmsrv.client.endpoint import Endpoint
from llmsrv.system.units import counted

PORT_MARK = "{port}"
Span = tuple[int, int]  # the least and the most


@dataclass(frozen=True)
class Target:
    """A target is a server that is running at `endpoint`, or that `command` starts."""

    name: str
    endpoint: Endpoint | None = None
    command: tuple[str, ...] = ()


@dataclass(frozen=True)
class Load:
    """A load is `concurrency` streams that each send one request after another, or `rate` arrivals a second."""

    concurrency: int | None
    rate: float | None
    requests: int | None
    duration: float | None

    @property
    def level(self) -> float:
        return self.concurrency or self.rate or 0

    def __str__(self) -> str:
        if self.concurrency:
            return counted(self.concurrency, "stream")
        return "1 request/s" if self.level == 1 else f"{self.level:,.10g} requests/s"


@dataclass(frozen=True, kw_only=True)
class Plan:
    targets: list[Target]
    loads: list[Load]
    rounds: int
    warmup: int
    api: str
    model: str | None
    key: str
    data: Path | None
    prompt_tokens: Span | None  # None with a data file
    max_tokens: Span | None  # None leaves it to the data file
    shared_prefix: int
    extra_body: dict[str, Any]
    seed: int
    timeout: float
    start_timeout: float
    watch_kv: bool
    json: Path | None
    chart: Path | None

    @property
    def json_to_stdout(self) -> bool:
        return self.json == Path("-")
