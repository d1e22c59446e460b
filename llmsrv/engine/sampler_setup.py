"""Builds a sequence's samplers once it has a slot: on the spot, or on another thread if that takes long."""

from functools import partial

from llmsrv.engine.generation import Generation
from llmsrv.engine.request import Request
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.ticket import Ticket
from llmsrv.engine.transfers import Background
from llmsrv.grammar.vocabulary import Vocabulary

_MOST_AT_ONCE = 2
_QUICK_ITEMS = 512  # of a prompt that penalties read, of biases, or of tokens kept from an earlier draw


class SamplerSetup:
    def __init__(self, vocabulary: Vocabulary, background: Background) -> None:
        self._vocabulary = vocabulary
        self._background = background
        self._building: set[Ticket] = set()  # one sequence of each, so that a batch leaves a thread to others
        self.failed: list[tuple[Sequence, Exception]] = []  # for the engine to end, once the scheduler is done

    def begin(self, sequence: Sequence) -> bool:
        """Says whether the sequence can run now. If not, the engine is woken when it should ask again."""
        if _is_quick(sequence.request):
            self._take(sequence, self._build(sequence))
        elif sequence.ticket not in self._building and len(self._building) < _MOST_AT_ONCE:
            self._building.add(sequence.ticket)
            self._background(lambda: partial(self._take, sequence, self._build(sequence)))
        return sequence.begun

    def _build(self, sequence: Sequence) -> Generation | Exception:
        try:
            return Generation(sequence.request, self._vocabulary, sequence.room)
        except Exception as error:
            return error

    def _take(self, sequence: Sequence, built: Generation | Exception) -> None:
        self._building.discard(sequence.ticket)
        if isinstance(built, Exception):
            self.failed.append((sequence, built))
        else:
            sequence.begin(built)


def _is_quick(request: Request) -> bool:
    sampling = request.sampling
    reads_all = sampling.dry_multiplier > 0 or (sampling.penalizes and not 0 <= sampling.repeat_last_n <= _QUICK_ITEMS)
    if reads_all and len(request.prompt) > _QUICK_ITEMS:
        return False
    return request.constraint is None and len(sampling.logit_bias) + len(request.redraw.kept) <= _QUICK_ITEMS
