"""Watches a server's KV use, through whichever route tells it."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from llmsrv.client.endpoint import Endpoint
from llmsrv.client.exchange import RequestFailedError, get

_FIRST_SECONDS, _USUAL_SECONDS, _TIMEOUT_SECONDS = 0.02, 1.0, 10.0
_GAUGES = re.compile(
    rb"^(?:llmsrv:kv_usage_ratio|llamacpp:kv_cache_usage_ratio|vllm:(?:kv|gpu)_cache_usage_perc|sglang:token_usage)"
    rb"(?:\{.*\})? +(\d+\.?\d*(?:e-\d+)?)\s",
    re.MULTILINE,
)
_Count = Annotated[int, Meta(ge=0, le=2**40)]


class _Pages(Struct):
    active: _Count
    idle: _Count
    free: _Count


class _Overview(Struct):
    pages: _Pages


class _Slot(Struct):
    is_processing: bool = True
    n_tokens: _Count | None = None
    n_past: _Count | None = None
    n_prompt_tokens: _Count | None = None  # in llama-server, this grows with the reply

    @property
    def held(self) -> int | None:
        return next((count for count in (self.n_tokens, self.n_past, self.n_prompt_tokens) if count is not None), None)


def _from_metrics(body: bytes) -> float | None:
    return max((min(1.0, float(share)) for share in _GAUGES.findall(body + b"\n")), default=None)


def _from_overview(body: bytes) -> float | None:
    pages = msgspec.json.decode(body, type=_Overview).pages
    return pages.active / max(1, pages.active + pages.idle + pages.free)


def _from_slots(body: bytes) -> float | None:
    """Gives the use in tokens and not as a share, since the slots do not say whether they share one pool."""
    slots = [slot for slot in msgspec.json.decode(body, type=list[_Slot]) if slot.held is not None]
    return sum(slot.held or 0 for slot in slots if slot.is_processing) if slots else None


@dataclass(frozen=True)
class Gauge:
    route: str
    in_tokens: bool  # or else as a share of the pool
    parse: Callable[[bytes], float | None]


_CHOICES = (
    Gauge("/metrics", False, _from_metrics),
    Gauge("/slots/overview", False, _from_overview),
    Gauge("/slots", True, _from_slots),
)


class KvWatch:
    def __init__(self, endpoint: Endpoint, *, enabled: bool) -> None:
        self.gauge: Gauge | None = None
        self._endpoint = endpoint
        self._choices = list(_CHOICES) if enabled else []

    async def watch(self, readings: list[float]) -> None:
        """Adds readings until it is cancelled: often at first, to see a short run, and then seldom, to cost little."""
        pause = _FIRST_SECONDS
        while self._choices:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _USUAL_SECONDS)
            for gauge in [self.gauge] if self.gauge else list(self._choices):
                if (reading := await self._read(gauge)) is not None:
                    self.gauge = gauge
                    readings.append(reading)
                    break

    async def _read(self, gauge: Gauge) -> float | None:
        try:
            reply = await get(self._endpoint, self._endpoint.root + gauge.route, _TIMEOUT_SECONDS)
            reading = gauge.parse(bytes(reply.body)) if reply.status == 200 else None
        except RequestFailedError:
            return None  # it may only be busy
        except (ValueError, RecursionError):
            reading = None
        # llama-server's slots have no counts until one is used, so a /slots that answers is asked again.
        if reading is None and not self.gauge and not (gauge.in_tokens and reply.status == 200):
            self._choices.remove(gauge)
        return reading
