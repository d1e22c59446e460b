"""Shares a model's layers out among the workers that are there."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from llmsrv.backend import BackendError, RunnerOptions
from llmsrv.cluster.member import weight_bytes
from llmsrv.cluster.runner import Offers, least_ranges
from llmsrv.graph import Graph, KvFormat
from llmsrv.kv.block_table import pages_for
from llmsrv.kv.cache import OtherPools
from llmsrv.runtime.placement import sizing
from llmsrv.system.errors import StartupError
from llmsrv.system.units import layers_text, size_text

Layout = dict[int, range]


class ClusterPlanner:
    def __init__(
        self,
        graph: Graph,
        names: Sequence[str],
        *,
        shares: Sequence[float],
        caps: Sequence[int],
        ctx_size: int,
        context: int,
        kv_format: KvFormat,
        needs: sizing.OtherNeeds,
    ) -> None:
        """Takes `shares`, and `caps` in bytes, that are empty or have one entry for each name."""
        self._graph = graph
        self._names = names
        self._shares = shares
        self._caps = caps
        self._ctx_size = ctx_size
        self._context = context
        self._kv_format = kv_format
        self._needs = needs
        self._cuts = [0, *(each.stop for each in least_ranges(graph))]
        self._known: dict[frozenset[int], Layout] = {}
        self.pages = 0
        self.other_pools = OtherPools()

    def first(self, offers: Offers) -> tuple[Layout, RunnerOptions]:
        room = self.memory_bytes(offers)
        for usual in (sizing.DECENT_TOKENS, sizing.LEAST_TOKENS):
            tokens = self._ctx_size or min(self._context, usual)
            self.pages, self.other_pools = pages_for(tokens), self._needs.least(tokens)
            layout = self._by_shares(offers) or self._by_memory(offers, room)
            if not (shortage := self._shortage(offers, room, layout)):
                break
        else:
            hint = "add a worker, raise --mem, or use a smaller quantization or -c"
            if self._shares:
                hint = f"change -ts, {hint}"
            raise StartupError(f"{shortage}; {hint}")
        memories = [
            sizing.Memory(
                f"{self._names[at]}'s memory",
                room[at],
                not _uses_host_memory(offers, at),
                weight_bytes(offers[at], layers),
                self._cell_bytes(layers),
            )
            for at, layers in layout.items()
            if layers
        ]
        self.pages, others = sizing.pools(memories, self._ctx_size, self._context, self._needs)
        self.other_pools, self._known = others, {frozenset(offers): layout}
        options = RunnerOptions(self.pages, self._kv_format, None, None, others.window_pages, others.states)
        return layout, replace(options, longest_image=self._needs.longest_image)

    def again(self, offers: Offers) -> Layout:
        """Plans anew, and prefers a layout that these workers had before: they have its weights, and it its bits."""
        if not offers:
            raise BackendError("no worker is there")
        room, key = self.memory_bytes(offers), frozenset(offers)
        for layout in filter(None, (self._known.get(key), self._by_shares(offers), self._by_memory(offers, room))):
            if not (shortage := self._shortage(offers, room, layout)):
                self._known[key] = layout
                return layout
        raise BackendError(f"the model does not fit on the workers that are left, with this -c and --mem: {shortage}")

    def memory_bytes(self, offers: Offers) -> dict[int, int]:
        sharers = Counter(offer.machine for at, offer in offers.items() if _uses_host_memory(offers, at))
        room = {}
        for at, offer in offers.items():
            free = offer.device.free_bytes if offer.device.name == "CPU" else sizing.usable_gpu_bytes(offer.device)
            free //= sharers[offer.machine] if _uses_host_memory(offers, at) else 1
            room[at] = min(free, offer.memory or free, self._caps[at] if self._caps else free)
        return room

    def _by_shares(self, offers: Offers) -> Layout:
        shares = [self._shares[at] for at in sorted(offers)] if self._shares else []
        if not any(shares):
            return {}
        ranges, cut = sizing.split_by_shares(0, len(self._graph.layers), shares), self._graph.cut_before
        return {at: range(cut(each.start), cut(each.stop)) for at, each in zip(sorted(offers), ranges, strict=True)}

    def _by_memory(self, offers: Offers, room: dict[int, int]) -> Layout:
        """Balances the workers. The embeddings take memory but no time, so they count only if memory is short."""
        tables = sum(each.rows * each.row_bytes for each in self._graph.layer_range(0, 0).weights())
        even = self._balanced(offers, room, tables)
        return self._balanced(offers, room, 0) if self._shortage(offers, room, even) else even

    def _balanced(self, offers: Offers, room: dict[int, int], uncounted: int) -> Layout:
        def load(at: int, start: int, stop: int) -> float:
            need = self._need(offers, at, range(self._cuts[start], self._cuts[stop]))
            if start == 0:
                need = max(0, need - uncounted)
            return need / max(1, room[at])

        ranges = sizing.split_by_memory(0, len(self._cuts) - 1, [partial(load, at) for at in sorted(offers)])
        return {
            at: range(self._cuts[each.start], self._cuts[each.stop])
            for at, each in zip(sorted(offers), ranges, strict=True)
        }

    def _cell_bytes(self, layers: range) -> tuple[int, ...]:
        return self._kv_format.sizes(self._graph.layer_range(layers.start, layers.stop))

    def _need(self, offers: Offers, at: int, layers: range) -> int:
        if not layers:
            return 0
        weights = weight_bytes(offers[at], layers)
        return sizing.needed_bytes(weights, self._cell_bytes(layers), self.pages, self.other_pools)

    def _shortage(self, offers: Offers, room: dict[int, int], layout: Layout) -> str | None:
        for at, layers in layout.items():
            if (need := self._need(offers, at, layers)) > room[at]:
                return (
                    f"{self._names[at]} would need {size_text(need)} for {layers_text(layers)} and their cache, "
                    f"and has {size_text(room[at])}"
                )
        return None


def _uses_host_memory(offers: Offers, at: int) -> bool:
    return offers[at].device.name == "CPU" or offers[at].device.shares_host_memory
