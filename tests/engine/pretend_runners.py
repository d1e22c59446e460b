"""Runners that wrap the CPU's, and fail, draw tokens or keep several steps in flight as other devices do."""

from dataclasses import replace
from types import SimpleNamespace

from llmsrv.backend.remote import Presence, WorkerLostError


class FlakyRunner:
    """When told to, it wrecks the whole pool in the middle of a step."""

    def __init__(self, runner):
        self.runner = runner
        self.fails = lambda batch: False
        self.batches = []
        self.draws_tokens = getattr(runner, "draws_tokens", False)

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def start(self, batch):
        self.batches.append([span.length for span in batch.spans])
        step = self.runner.start(batch)
        if self.fails(batch):
            self.runner.release_pages(0)
            raise RuntimeError("device lost")
        return step


class PretendDevice(FlakyRunner):
    """It draws tokens as a GPU does, and gets every `errs_every`th wrong. `calls` has its starts and collects."""

    def __init__(self, runner, vocabulary_size):
        super().__init__(runner)
        self._vocabulary_size = vocabulary_size
        self.draws_tokens, self.errs_every, self.fails_late = True, 0, False
        self.calls, self._drawn, self._draws = [], [], 0

    def start(self, batch):
        tokens, number, asked = list(batch.tokens), len(self.batches), batch.logits_requests
        for row, draw in batch.drawn_rows:
            tokens[row] = self._drawn[draw]
        more = [asked[index]._replace(top_k=draw.top_k, report=None) for index, draw in batch.draws]
        result = super().start(replace(batch, tokens=tokens, logits_requests=[*asked, *more])).collect()
        result.drawn = list(map(self._draw, batch.draws, result.scores[len(asked) :]))
        del result.scores[len(asked) :]
        self._drawn = result.drawn or self._drawn
        self.calls.append(("start", number))
        return SimpleNamespace(collect=lambda: self._collect(number) or result)

    def _draw(self, asked, scores):
        self._draws += 1
        is_wrong = self.errs_every and self._draws % self.errs_every == 0
        return (asked[1].token(scores.ids, scores.logits) + is_wrong) % self._vocabulary_size

    def _collect(self, number):
        self.calls.append(("collect", number))
        if self.fails_late:
            self.fails_late = False
            self.runner.release_pages(0)
            raise RuntimeError("device lost")


class PretendCluster(FlakyRunner):
    """Several steps are in flight. A failure shows only as a step is collected, and lasts until the next poll."""

    outage, keeps_numerics = None, True

    def __init__(self, runner, stages):
        super().__init__(runner)
        self.max_in_flight, self.presence, self.most_in_flight, self._in_flight = stages, Presence.READY, 0, 0

    def workers(self):
        return []

    def on_change(self, wake):
        pass

    def lose(self, presence=Presence.FRESH):
        self.runner.release_pages(0)
        self.presence, self._in_flight = presence, 0

    def poll(self):
        presence = self.presence
        self.presence = Presence.READY if presence is Presence.FRESH else presence
        return presence

    def start(self, batch):
        try:
            step = super().start(batch)
        except RuntimeError:
            self.lose()
        self._in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self._in_flight)
        return SimpleNamespace(collect=lambda: self._check(landing=1) or step.collect())

    def export_kv(self, *arguments):
        return self._check() or self.runner.export_kv(*arguments)

    def import_kv(self, *arguments):
        return self._check() or self.runner.import_kv(*arguments)

    def _check(self, landing=0):
        self._in_flight -= landing
        if self.presence is not Presence.READY:
            raise WorkerLostError
