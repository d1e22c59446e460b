"""Decides who is next for slots or pages, and who gives way: tenants get equal shares, and so do a tenant's requests.

`priority` orders only one tenant's requests, so no client can put itself before another.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping

from llmsrv.engine.sequence import Sequence
from llmsrv.engine.ticket import Ticket

Line = deque[Sequence]  # of one ticket
_Entry = tuple[tuple[int, ...], int, Line]


class Shares:
    """Counts the sequences that hold something, by tenant and by request."""

    def __init__(self, holders: Iterable[Sequence]) -> None:
        self._holders: dict[Sequence, None] = {}
        self._tenants: Counter[str] = Counter()
        self._tickets: Counter[Ticket] = Counter()
        self._short: Counter[str] = Counter()  # by tenant
        for sequence in holders:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        self._holders[sequence] = None
        self._count(sequence.ticket, 1)

    def remove(self, sequence: Sequence) -> None:
        del self._holders[sequence]
        self._count(sequence.ticket, -1)

    def in_turn(self, lines: Iterable[Line], served: Mapping[str, int]) -> Iterator[Line]:
        """Yields the line whose head is next, for as long as the caller shortens it; else that line is passed over.

        `served` has each tenant's last turn, and like the shares it may change between two lines.
        """
        heaps: dict[str, list[_Entry]] = {}
        for line in lines:
            ticket = line[0].ticket
            if not ticket.paused:
                heaps.setdefault(ticket.tenant.name, []).append((self._rank(line), line[0].id, line))
        for heap in heaps.values():
            heapq.heapify(heap)
        while heaps:
            tenant = min(heaps, key=lambda name: (self._tenants[name], served.get(name, 0)))
            rank, _, line = heapq.heappop(heaps[tenant])
            length, is_stale = len(line), rank != self._rank(line)
            if not is_stale:
                yield line
            if is_stale or 0 < len(line) < length:
                heapq.heappush(heaps[tenant], (self._rank(line), line[0].id, line))
            if not heaps[tenant]:
                del heaps[tenant]

    def _is_express(self, ticket: Ticket) -> bool:
        """Says whether a request may go ahead because it is short: one at a time may, beside a tenant's others."""
        tenant = ticket.tenant.name
        return ticket.is_short and self._tenants[tenant] > 0 and not self._short[tenant]

    def victim_for(self, ticket: Ticket) -> Sequence | None:
        """Finds a holder that must give way to this request. The two never simply swap their standing."""
        if not self._holders:
            return None
        tenant, weakest = ticket.tenant.name, self.weakest()
        if weakest.ticket.paused or self._tenants[weakest.ticket.tenant.name] > self._tenants[tenant] + 1:
            return weakest
        if not self._tenants[tenant]:
            return None
        rival = self.weakest(each for each in self._holders if each.ticket.tenant.name == tenant)
        if rival.ticket.priority != ticket.priority:
            return rival if rival.ticket.priority > ticket.priority else None
        if self._tickets[rival.ticket] > self._tickets[ticket] + 1:
            return rival
        return rival if self._is_express(ticket) and self._tenants[tenant] > 1 else None

    def weakest(self, among: Iterable[Sequence] | None = None) -> Sequence:
        """Finds the holder that is first to give way."""

        def weakness(sequence: Sequence) -> tuple[int, ...]:
            ticket = sequence.ticket
            # A shifted sequence would have to replay everything that it ever dropped.
            unshifted = len(sequence.history) <= sequence.capacity
            tenant, request = self._tenants[ticket.tenant.name], self._tickets[ticket]
            return ticket.paused, tenant, ticket.priority, request, not ticket.is_short, unshifted, sequence.id

        return max(self._holders if among is None else among, key=weakness)

    def _rank(self, line: Line) -> tuple[int, ...]:
        """Orders a tenant's lines. Among equals, one that was preempted goes on before another starts."""
        ticket, is_new = line[0].ticket, not line[0].last_step
        return ticket.priority, not self._is_express(ticket), self._tickets[ticket], is_new, ticket.turn

    def _count(self, ticket: Ticket, change: int) -> None:
        self._tenants[ticket.tenant.name] += change
        self._tickets[ticket] += change
        if ticket.is_short:
            self._short[ticket.tenant.name] += change
