"""Where a prompt's tiles lie, and what follows from that for positions and cuts."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from operator import attrgetter

import numpy as np

from llmsrv.graph import Ints
from llmsrv.kv.media import Media

_by_start, _by_stop = attrgetter("start"), attrgetter("stop")


class Layout:
    """Answers for places in a history that starts with the prompt, and that no shift has shortened."""

    def __init__(self, media: tuple[Media, ...], *, has_rope_axes: bool) -> None:
        """With `has_rope_axes`, a tile takes only as many positions as its longer side has tokens."""
        self.media = media
        self.has_rope_axes = has_rope_axes
        unused = (each.tile.tokens - max(each.tile.rows, each.tile.columns) if has_rope_axes else 0 for each in media)
        self._unused = list(accumulate(unused, initial=0))  # positions, by the count of tiles before a place

    def overlapping(self, places: range) -> tuple[Media, ...]:
        if not places:
            return ()
        first = bisect_right(self.media, places.start, key=_by_stop)
        return self.media[first : bisect_left(self.media, places.stop, key=_by_start)]

    def tile_start(self, place: int) -> int:
        """Gives the start of the tile that holds a place, or else the place."""
        return min([place, *(each.start for each in self.overlapping(range(place, place + 1)))])

    def around_image(self, place: int) -> tuple[int, int]:
        """Gives the nearest places before and after this one that cut no image. They are itself if it cuts none."""
        media, first = self.media, bisect_right(self.media, place, key=_by_stop)
        if first == len(media) or (place <= media[first].start and not media[first].continues_image):
            return place, place
        last = first
        while first and media[first].continues_image:
            first -= 1
        while last + 1 < len(media) and media[last + 1].continues_image:
            last += 1
        return min(place, media[first].start), media[last].stop

    def distance(self, start: int, stop: int) -> int:
        """Counts the positions between two places that cut no tile."""
        return self._position(stop) - self._position(start)

    def positions(self, places: range) -> Ints:
        """Gives [places, 3]: each one's position, and then those by y and by x. It is for a rope with axes."""
        found = np.empty((len(places), 3), np.int32)
        found[:] = self._position(places.start) + np.arange(len(places))[:, None]
        for each in self.overlapping(places):
            first, stop = max(each.start, places.start), min(each.stop, places.stop)
            own, after = found[first - places.start : stop - places.start], found[stop - places.start :]
            own[:] = self._position(each.start)
            own[:, 1:] += np.column_stack(np.divmod(np.arange(first, stop) - each.start, each.tile.columns))
            after[:] = self._position(each.stop) + np.arange(len(after))[:, None]
        return found

    def _position(self, place: int) -> int:
        return place - self._unused[bisect_right(self.media, place, key=_by_stop)]
