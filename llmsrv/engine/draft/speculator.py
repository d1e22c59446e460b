"""Adds draft tokens to a step where they are likely to pay.

A draft token counts only if the sampler then draws it. So results never depend on this, and it may go by the clock.
"""

from dataclasses import dataclass

from llmsrv.engine.draft.lookup import Lookup
from llmsrv.engine.draft.model import DraftModel
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.step_budget import Plan
from llmsrv.kv.cache import KvCache

_LEAST_PRICE = 0.2  # however cheap a draft token seems, since the chances are draft tokens too
_MOST_PRICE = 1.5
_INDEXED_TOKENS = 1 << 17  # for new lookups in one step


@dataclass(slots=True)
class _Costs:
    """Of steps that only decode some number of streams."""

    price: float  # of one draft token, in streams' tokens: the chance from which it pays
    seconds: float = 0.0  # without draft tokens


class Speculator:
    def __init__(
        self, cache: KvCache, step_tokens: int, most: int, *, looks_up: bool, model: DraftModel | None
    ) -> None:
        self._cache = cache
        self._step_tokens = step_tokens
        self._most = most if looks_up or model else 0
        self._looks_up = looks_up
        self.model = model
        self._costs: dict[int, _Costs] = {}

    @property
    def enabled(self) -> bool:
        return self._most > 0

    def draft(self, plan: Plan, host_seconds: float) -> dict[Sequence, list[int]]:
        """Draft tokens to follow each stream's token, with pages for them. Prompts have a better use for a step's room.

        Sampling them all may take `host_seconds`.
        """
        spare = min(self._most, self._step_tokens // len(plan) - 1) if plan else 0
        if spare <= 0 or any(sequence.gap > 1 for sequence, _ in plan):
            return {}
        costs = self._costs_of(len(plan))
        price = max(costs.price, _LEAST_PRICE)
        drafts, undrafted, indexed, seconds_each = {}, {}, 0, host_seconds / len(plan)
        for sequence, _ in plan:
            most = min(spare, sequence.most_draft_tokens)
            if most * sequence.token_seconds > seconds_each:
                most = int(seconds_each / sequence.token_seconds)
            if most <= 0:
                continue
            if self._looks_up and not sequence.lookup and indexed < _INDEXED_TOKENS:
                sequence.lookup = Lookup(sequence.history)
                indexed += len(sequence.history)
            if sequence.lookup and (draft_tokens := sequence.lookup.propose(most, price)):
                drafts[sequence] = draft_tokens
            else:
                undrafted[sequence] = most
        # Without a plain step to compare with, nothing would ever be found too dear.
        if not costs.seconds:
            return {}
        if self.model:
            drafts |= self.model.propose(undrafted, price, costs.seconds)
        return {
            sequence: draft_tokens[:count]
            for sequence, draft_tokens in drafts.items()
            if draft_tokens
            and sequence.block_table
            and (count := self._cache.allow_draft_tokens(sequence.block_table, sequence.held + 1, len(draft_tokens)))
        }

    def observe(self, streams: int, draft_tokens: int, seconds: float) -> None:
        costs = self._costs_of(streams)
        if not draft_tokens:
            costs.seconds += (seconds - costs.seconds) * (0.1 if costs.seconds else 1)
            costs.price += (_first_price(streams) - costs.price) * 0.005  # so that a high price is put to the test
        else:
            price = (seconds / costs.seconds - 1) * streams / draft_tokens
            costs.price += (max(0.0, min(price, _MOST_PRICE)) - costs.price) * 0.1

    def _costs_of(self, streams: int) -> _Costs:
        if streams not in self._costs:
            self._costs[streams] = _Costs(_first_price(streams))
        return self._costs[streams]


def _first_price(streams: int) -> float:
    """The fuller a step is, the less of it is the reading of weights, which draft tokens get for nothing."""
    return min(0.85, 0.2 + 0.1 * streams)
