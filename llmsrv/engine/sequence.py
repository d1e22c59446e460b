"""A request inside the engine: tokens known, and tokens computed. There are no phases, only the gap between them."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from llmsrv.engine.draft.lookup import Lookup
from llmsrv.engine.generation import Generation
from llmsrv.engine.readout import Readout
from llmsrv.engine.request import Event, Finished, Progress, Request
from llmsrv.engine.ticket import Ticket
from llmsrv.kv.block_table import BlockTable
from llmsrv.kv.slots import Contents, Slot, packed
from llmsrv.kv.stored_kv import StoredKv
from llmsrv.kv.tenants import Root

Listener = Callable[[Event], None]

_LEAST_SHIFTABLE = 3
_ids = count()


class Summary(NamedTuple):
    """What a monitor is told of a slot's request. It holds nothing large, since it outlasts the request."""

    id: int
    settings: Request  # with no prompt, stop string, bias or constraint
    made: int
    has_new_line: bool
    seconds: float  # from the first token to the last
    discard: int


class Sequence:
    generation: Generation  # once it has begun

    def __init__(self, request: Request, listener: Listener, ticket: Ticket, context_length: int, shifts: bool) -> None:
        """Takes little time and memory, since a batch may leave many in the queue."""
        self.id = next(_ids)  # also its age
        self.request = request
        self.listener = listener
        self.ticket = ticket
        self.root = Root(ticket.tenant.space, request.salt)
        self.room = None if shifts else context_length - len(request.prompt)
        self.readout = Readout(request)
        self.begun = False
        kept = request.redraw.kept
        self.history = [*request.prompt, *kept] if kept else request.prompt  # copied when it begins
        self.conversation = ""  # an id for what it leaves in its slot, once it has begun
        self.token_seconds = 0.0  # what its last token took of the engine thread
        self.stored: StoredKv | None = None  # from a slot file
        self.just_loaded = False  # so its next admission need not look at the disk
        self.disk_keys: list[bytes] = []  # of the blocks offered to the disk tier so far
        self.slot: Slot | None = None
        self.block_table: BlockTable | None = None
        self.dropped = 0  # by shifts so far; a replay starts from 0 and drops the same tokens again
        self.cached = 0  # prompt tokens that it had when it first computed
        self.awaits: tuple[Sequence, int] | None = None  # another sequence that is computing its prefix, and how far
        self.last_step = 0  # 0 until it has been in one
        self.in_flight = False  # it is in a step that has not been collected, and must be left as it is
        self.failures = 0  # failed steps since its last token
        self.lookup: Lookup | None = None
        self.drafted = self.accepted = 0  # draft tokens
        self.arrived_at = time.perf_counter()
        self.started_at = self.first_token_at = self.last_token_at = 0.0

        self.capacity = context_length - 1  # the last token of a window is sampled but never computed
        keep = len(request.prompt) if request.keep < 0 else request.keep
        self.keep = min(keep, self.capacity - _LEAST_SHIFTABLE)
        self.discard = min(request.discard or (self.capacity - self.keep) // 2, self.capacity - self.keep)

    def begin(self, generation: Generation) -> None:
        self.generation, self.history, self.conversation = generation, list(self.history), secrets.token_hex(12)
        self.begun = True

    @property
    def made(self) -> int:
        """Counts the tokens that it has generated."""
        return len(self.history) - len(self.request.prompt)

    @property
    def is_ready(self) -> bool:
        """Says whether it can be in the next step: it waits for no disk, step, client or grammar."""
        table = self.block_table
        return table is not None and not (
            table.loading or self.in_flight or self.ticket.paused or self.generation.pending
        )

    @property
    def held(self) -> int:
        table = self.block_table  # read once, since /slots asks from another thread
        return table.held if table else 0

    @property
    def computed(self) -> int:
        """How much of the history is done."""
        return self.dropped + self.held

    @property
    def gap(self) -> int:
        table = self.block_table  # spelled out, since every step asks every stream several times
        return len(self.history) - self.dropped - (table.held if table else 0)

    @property
    def samples(self) -> bool:
        return self.request.max_tokens != 0

    @property
    def may_reuse(self) -> bool:
        """Even without `reuse_cache`, a later choice shares the first's pages, and a preempted one takes its own."""
        return self.request.reuse_cache or self.request.choice > 0 or self.last_step > 0

    @property
    def reusable(self) -> int:
        """The last token is computed for its logits, and nothing past a shift is ever cached."""
        if not self.may_reuse:
            return 0
        return self.readout.unread.start if self.readout.unread else min(len(self.history), self.capacity) - 1

    @property
    def loadable(self) -> int:
        """If it wants nothing back, it need not compute even its last token."""
        return self.reusable + (not self.samples and not self.readout.unread)

    @property
    def most_tokens(self) -> int:
        """That it can compute in one step."""
        most = min(self.gap, self.capacity - self.held)
        return min(most, self.readout.most_rows) if self.readout.unread else most

    @property
    def most_draft_tokens(self) -> int:
        """That may follow a stream's token in one step: none past the next shift, or the last token that it wants."""
        made, limit = self.made, self.request.max_tokens
        if not made or self.failures:
            return 0
        most = self.capacity - self.held - 1
        return most if limit is None else min(most, limit - made - 1)

    def next_tokens(self, count: int) -> list[int]:
        """After a shift that starts over, these begin with the kept ones."""
        held = self.held
        if self.dropped and held < self.keep:
            return (self.history[held : self.keep] + self.history[self.keep + self.dropped :])[:count]
        return self.history[held + self.dropped : held + self.dropped + count]

    def progress(self, now: float) -> Progress:
        logprobs = None if self.gap else self.readout.logprobs
        return Progress(self.cached, self.computed, now - self.started_at, logprobs)

    def context(self) -> list[int]:
        """The tokens whose KV it holds."""
        done = self.history[: self.computed]
        return done[: self.keep] + done[self.keep + self.dropped :]

    def contents(self) -> Contents:
        """Gives what it leaves in its slot."""
        history = packed(self.history[: self.computed])
        tokens = history[: self.keep] + history[self.keep + self.dropped :] if self.dropped else history
        prompt_length = min(len(self.request.prompt), len(history))
        return Contents(self.root, tokens, history, prompt_length, self.conversation, self.request.slot is not None)

    def summary(self) -> Summary:
        """Describes it, on any thread."""
        asked = self.request
        settings = Request(
            [],
            asked.max_tokens,
            replace(asked.sampling, logit_bias=()) if asked.sampling.logit_bias else asked.sampling,
            ignore_eos=asked.ignore_eos,
            logprobs=asked.logprobs,
            stream=asked.stream,
            keep=asked.keep,
            discard=asked.discard,
            post_sampling_probs=asked.post_sampling_probs,
        )
        has_new_line, seconds = self.begun and self.generation.has_new_line, self.last_token_at - self.first_token_at
        return Summary(self.id, settings, self.made, has_new_line, seconds, self.discard)

    def finished(self) -> Finished:
        assert self.slot
        now, generation = time.perf_counter(), self.generation
        first_token_at = self.first_token_at or now
        return Finished(
            reason=generation.reason or "limit",
            stop_word=generation.stop_word,
            text="".join(generation.texts),
            tokens=generation.tokens,
            logprobs=generation.logprobs,
            slot=self.slot.number,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.cached,
            held_tokens=self.held,
            dropped_tokens=self.dropped,
            prompt_seconds=first_token_at - self.started_at,
            generation_seconds=now - first_token_at,
            prompt_logprobs=self.readout.logprobs,
            embedding=self.readout.embedding(),
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            conversation=self.conversation,
        )
