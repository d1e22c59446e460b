"""Measures how long a device would stand idle between steps, with the real engine service and a timed test double.

The double's steps take a fixed time on a clock of their own, one after another, as on a GPU's stream. Its own work,
which includes a second draw of each token, counts as the host's.
"""

import argparse
import asyncio
import time
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from llmsrv.backend import Batch, Scores, StepResult
from llmsrv.engine.draft.lookup import LookupDrafter
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request, Token
from llmsrv.engine.service.engine_service import EngineService
from llmsrv.engine.settings import EngineSettings
from llmsrv.graph import Bytes, CacheKind, Ints
from llmsrv.kv.tenants import ANYONE
from llmsrv.sampling.settings import Sampling
from llmsrv.system.fast_json import orjson

TOKENS, CANDIDATES, PROMPT_TOKENS = 8192, 40, 256
# The logit by which the likeliest token leads, beyond Zipf's law. An edit mostly repeats its prompt, so it has drafts.
TEXTS = {"prose": 0.0, "edit": 6.0}


class Words:
    pieces = tuple(b" w%d" % token for token in range(TOKENS))
    control_ids = end_ids = frozenset[int]()


def chain(lead: float) -> list[Scores]:
    """Gives the scores that follow each token. The likeliest is the next token in a circle of a prompt's length."""
    rng, rows = np.random.default_rng(0), []
    for token in range(TOKENS):
        following = (token + 1) % PROMPT_TOKENS if lead else int(rng.integers(TOKENS))
        others = (following + 1 + rng.choice(TOKENS - 1, CANDIDATES - 1, replace=False)) % TOKENS
        logits = -1.5 * np.log(np.arange(1, CANDIDATES + 1))
        logits[0] += lead if token % 50 else 0
        rows.append(Scores([following, *others.tolist()], logits.tolist(), None, [], [], 0.0))
    return rows


@dataclass
class TimedStep:
    result: StepResult
    done_at: float

    def collect(self) -> StepResult:
        time.sleep(max(0.0, self.done_at - time.perf_counter()))
        return self.result


class TimedDevice:
    description = numerics = "timed"
    max_in_flight = 1

    def __init__(self, rows: list[Scores], step_seconds: float, *, draws_tokens: bool) -> None:
        self._rows, self._step_seconds, self.draws_tokens = rows, step_seconds, draws_tokens
        self._drawn: list[int] = []
        self.steps, self.first_at, self.done_at = 0, 0.0, 0.0

    @property
    def idle_share(self) -> float:
        return 1 - self.steps * self._step_seconds / (self.done_at - self.first_at)

    def start(self, batch: Batch) -> TimedStep:
        tokens = list(batch.tokens)
        for row, number in batch.drawn_rows:
            tokens[row] = self._drawn[number]
        scores = [self._rows[tokens[request.row]] for request in batch.logits_requests]
        drawn = [draw.token(scores[index].ids, scores[index].logits) for index, draw in batch.draws]
        self._drawn = drawn or self._drawn
        if batch.spans:
            now = time.perf_counter()
            self.steps, self.first_at = self.steps + 1, self.first_at or now
            self.done_at = max(now, self.done_at) + self._step_seconds
        return TimedStep(StepResult(scores, drawn=drawn), self.done_at)

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        return np.empty((len(cells), 0), np.uint8)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None:
        """Keeps nothing, since it has no KV."""

    def release_pages(self, first: int) -> None:
        """Has no memory to give back."""

    def close(self) -> None:
        """Has nothing to close."""


async def stream(service: EngineService, seed: int, count: int) -> list[int]:
    prompt = [(seed + at) % PROMPT_TOKENS for at in range(PROMPT_TOKENS)]
    reply = service.submit([Request(Prompt(prompt), count, Sampling(seed=seed), stream=True)], ANYONE)
    while not reply.done:
        if isinstance(update := (await reply.next())[1], Token):
            orjson.dumps({"content": update.text, "tokens": [update.id]})
    return reply.results[0].tokens


async def measure(device: TimedDevice, streams: int, count: int) -> tuple[list[list[int]], str]:
    """Gives the streams' tokens, and a line about the time from the first step to the last."""
    context = PROMPT_TOKENS + count + 32
    settings = EngineSettings(streams * context // 8, context, streams)
    service = EngineService(device, Words, settings, None, streams, [LookupDrafter()])
    try:
        await stream(service, 0, 8)  # so that the engine knows a step's time, as a server that has been up does
        await asyncio.sleep(0.1)
        before, device.steps, device.first_at = replace(service.engine.stats), 0, 0.0
        tokens = await asyncio.gather(*(stream(service, seed, count) for seed in range(streams)))
    finally:
        await service.close()
    made, steps, ahead, accepted, discarded = (
        getattr(service.engine.stats, name) - getattr(before, name)
        for name in ("generated_tokens", "steps", "steps_ahead", "accepted_tokens", "discarded_steps")
    )
    return tokens, (
        f"idle {max(0.0, device.idle_share):5.1%}, {made / (device.done_at - device.first_at):6.0f} tok/s, "
        f"{ahead} of {steps} steps ahead, {accepted} draft tokens accepted, {discarded} rows drawn in vain"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=600)
    options = parser.parse_args()
    chains = {text: chain(lead) for text, lead in TEXTS.items()}
    for text, streams in product(TEXTS, options.streams):
        replies = []
        for name, draws_tokens in (("in turns", False), ("overlapped", True)):
            device = TimedDevice(chains[text], options.step_ms / 1000, draws_tokens=draws_tokens)
            tokens, line = asyncio.run(measure(device, streams, options.tokens))
            replies.append(tokens)
            print(f"{text:5} {streams:3} streams, {name:10}: {line}", flush=True)
        if replies[0] != replies[1]:
            raise SystemExit("the replies differ")


if __name__ == "__main__":
    main()
