"""Drafts the next tokens with a small model that has the same vocabulary. It has a KV pool of its own."""

import logging
import math
import time
from bisect import bisect_right
from dataclasses import dataclass, field

from llmsrv.backend import Batch, LogitsRequest, Runner, Scores, Span
from llmsrv.engine.draft.drafter import Drafter
from llmsrv.engine.sequence import Sequence
from llmsrv.kv.block_table import BlockTable
from llmsrv.kv.cache import NO_OTHER_POOLS, KvCache, OtherPools
from llmsrv.kv.index import common_length
from llmsrv.kv.slots import Held

log = logging.getLogger(__name__)

# How often a draft token is right, by the small model's confidence in it, until the sequence shows otherwise.
_CONFIDENCE_CLASSES = (0.3, 0.6, 0.85)
_FIRST_CHANCES = (0.3, 0.5, 0.7, 0.9)
_FIRST_MEAN_CHANCE = 0.7
_LEARNING_RATE = 0.06
_FIRST_REST_STEPS, _LONGEST_REST_STEPS = 32, 1024
_CATCH_UP_TOKENS = 64  # a step, so that reading a long prompt does not make streams stutter


@dataclass(slots=True, eq=False)
class _Follower:
    """The small model's place in one sequence."""

    tokens: list[int]  # the sequence's context, as far as it has been copied
    dropped: int
    block_table: BlockTable
    draft_tokens: list[int] = field(default_factory=list)  # all but the last have their KV just past the block table's
    kinds: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=lambda: list(_FIRST_CHANCES))
    mean_chance: float = _FIRST_MEAN_CHANCE
    reached: float = 1.0  # the chance that all of `draft_tokens` are right
    rested: int = 0
    rest: int = _FIRST_REST_STEPS

    @property
    def last_draft_at(self) -> int:
        """Gives the position of the last draft token."""
        return self.block_table.held + len(self.draft_tokens) - 1

    def compare(self, actual: list[int]) -> int:
        """Compares the draft tokens with the tokens that came, and returns how many were right."""
        right = common_length(self.draft_tokens, actual)
        for at, kind in enumerate(self.kinds[: min(right + 1, len(actual))]):
            outcome = 1.0 if at < right else 0.0
            self.chances[kind] += (outcome - self.chances[kind]) * _LEARNING_RATE
            self.mean_chance += (outcome - self.mean_chance) * _LEARNING_RATE
        return right

    def pays(self, least_chance: float) -> bool:
        """Says whether to draft. Finding out costs a step, so after a failure it is tried ever more rarely."""
        if self.mean_chance >= least_chance:
            return True
        self.rested += 1
        if self.rested < self.rest:
            return False
        self.rested, self.rest = 0, min(2 * self.rest, _LONGEST_REST_STEPS)
        self.mean_chance = max(self.mean_chance, min(least_chance + 0.1, 0.9))
        return self.mean_chance >= least_chance


class DraftModel(Drafter):
    def __init__(
        self, runner: Runner, pages: int, context_length: int, vocabulary_size: int, others: OtherPools = NO_OTHER_POOLS
    ) -> None:
        """Takes a compiled draft model. `vocabulary_size` counts the ids that both models have."""
        self._runner = runner
        self._context_length = context_length
        self._vocabulary_size = vocabulary_size
        self._followers: dict[Sequence, _Follower] = {}
        self.cache = KvCache(pages, others)
        self._step_seconds = 0.0

    def propose(self, most: dict[Sequence, int], least_chance: float, step_seconds: float) -> dict[Sequence, list[int]]:
        """Drafts tokens that are likely enough to pay for being verified and for the draft model's own steps."""
        worth_a_step = least_chance + (self._step_seconds / step_seconds if step_seconds else 0.0)
        self._step_seconds *= 0.999  # or one slow step could end all drafting, and never be corrected
        followers = {}
        for sequence, count in most.items():
            follower = self._follow(sequence)
            if follower and follower.pays(worth_a_step) and self._has_room(follower, count):
                followers[follower] = sequence
        try:
            active = self._catch_up(list(followers))
            while active := [
                each
                for each in active
                if len(each.draft_tokens) < most[followers[each]]
                and each.reached * each.mean_chance >= worth_a_step
                and self.cache.allow_draft_tokens(each.block_table, each.last_draft_at, 1)
            ]:
                active = self._draft_further(active)
        except Exception as error:
            log.error("a step of the draft model failed (%r); it will compute its tokens again", error)
            self.reset()
            return {}
        return {
            sequence: each.draft_tokens if each.reached >= least_chance else each.draft_tokens[:-1]
            for each, sequence in followers.items()
        }

    def release(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self.cache.release(follower.block_table, follower.tokens)

    def forget(self, tenant: str, slot: int, erased: list[Held], kept: list[Held]) -> None:
        self.cache.forget(tenant, slot, erased, kept)

    def reset(self) -> None:
        self._followers.clear()
        self.cache.reset()

    def close(self) -> None:
        self._runner.close()

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocabulary_size else 0 for token in tokens]

    def _follow(self, sequence: Sequence) -> _Follower | None:
        follower = self._followers.get(sequence)
        assert sequence.slot
        if follower and follower.dropped == sequence.dropped and follower.block_table.slot == sequence.slot.number:
            new = self._known(sequence.history[len(follower.tokens) + follower.dropped :])
            follower.tokens += new
            if follower.draft_tokens:
                computed = min(follower.compare(new), len(follower.draft_tokens) - 1, len(new) - 1)
                self.cache.advance(follower.block_table, follower.tokens, max(0, computed))
            self.cache.discard_draft_tokens(follower.block_table)
            follower.draft_tokens, follower.kinds, follower.reached = [], [], 1.0
            return follower
        self.release(sequence)
        if sequence.held >= self._context_length - 1 or not self.cache.available:
            return None
        tokens = self._known(sequence.context() + sequence.history[-1:])
        match = self.cache.resumable(self.cache.index.match(tokens, len(tokens) - 1, sequence.root))
        if table := self.cache.allocate(match, match.length + 1, 0, sequence.root, sequence.slot.number):
            self._followers[sequence] = _Follower(tokens, sequence.dropped, table)
        return self._followers.get(sequence)

    def _has_room(self, follower: _Follower, count: int) -> bool:
        length = len(follower.tokens) + count
        return length <= self._context_length and self.cache.grow(follower.block_table, length)

    def _catch_up(self, followers: list[_Follower]) -> list[_Follower]:
        """Computes known tokens. Those that reach their sequence's end get a first draft token, and are returned."""
        tokens: list[int] = []
        spans, requests, current, spare = [], [], [], _CATCH_UP_TOKENS
        for each in followers:
            held, gap = each.block_table.held, len(each.tokens) - each.block_table.held
            count = min(gap, 2 + spare)
            spare -= max(0, count - 2)
            tokens += each.tokens[held : held + count]
            spans.append(self.cache.span(each.block_table, held, count))
            if count == gap:
                requests.append(LogitsRequest(len(tokens) - 1, 1, None, 0))
                current.append(each)
        scores = self._run(tokens, spans, requests, timed=spare == _CATCH_UP_TOKENS) if spans else []
        for each, span in zip(followers, spans, strict=True):
            self.cache.advance(each.block_table, each.tokens, span.length)
        return self._note(current, scores)

    def _draft_further(self, followers: list[_Follower]) -> list[_Follower]:
        spans = [self.cache.span(each.block_table, each.last_draft_at, 1) for each in followers]
        requests = [LogitsRequest(row, 1, None, 0) for row in range(len(followers))]
        return self._note(
            followers, self._run([each.draft_tokens[-1] for each in followers], spans, requests, timed=True)
        )

    def _run(self, tokens: list[int], spans: list[Span], requests: list[LogitsRequest], *, timed: bool) -> list[Scores]:
        started = time.perf_counter()
        scores = self._runner.start(Batch(tokens, spans, requests, self.cache.take_moves())).collect().scores
        if timed:
            self._step_seconds += (time.perf_counter() - started - self._step_seconds) * 0.1
        return scores

    def _note(self, followers: list[_Follower], rows: list[Scores]) -> list[_Follower]:
        """Appends each follower's likeliest token to its draft, and returns those that got one."""
        drafted = []
        for each, scores in zip(followers, rows, strict=True):
            if scores.ids and scores.ids[0] < self._vocabulary_size:
                kind = bisect_right(_CONFIDENCE_CLASSES, math.exp(min(0.0, scores.logits[0] - scores.log_sum_exp)))
                each.draft_tokens.append(scores.ids[0])
                each.kinds.append(kind)
                each.reached *= each.chances[kind]
                drafted.append(each)
        return drafted
