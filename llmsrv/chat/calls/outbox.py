"""Gathers a reply's deltas, and ends them at a stop string in its answer."""

from llmsrv.chat.conversation import Content, Delta
from llmsrv.engine.text_stream import StopFinder


class Outbox:
    """Reasoning and calls hold no stop string, and neither does the space after reasoning that is in the content."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.deltas: list[Delta] = []
        self.is_inlining = False  # what comes as content is reasoning
        self._stops = StopFinder(stops)
        self._follows_reasoning = False
        self._kept: int | None = None  # how many deltas came before the stop string

    @property
    def stop_word(self) -> str | None:
        return self._stops.stop_word

    def add_content(self, text: str) -> None:
        free = ""
        if self.is_inlining:
            free, text, self._follows_reasoning = text, "", True
        elif self._follows_reasoning:
            free, text = text[: len(text) - len(text.lstrip())], text.lstrip()
            self._follows_reasoning = not text
        self._pass(free, text, last=False)

    def end_content(self) -> None:
        """Lets go of text that looked like the start of a stop string, before anything of another kind."""
        self._pass("", "", last=True)

    def drain(self) -> list[Delta]:
        deltas, self.deltas = self.deltas[: self._kept], []
        if self._kept is not None:
            self._kept = 0
        return deltas

    def _pass(self, free: str, answer: str, *, last: bool) -> None:
        if self._kept is not None:
            return
        if text := free + self._stops.add(answer, last=last):
            self.deltas.append(Content(text))
        if self.stop_word is not None:
            self._kept = len(self.deltas)
