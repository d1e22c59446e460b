"""The parser for --skip-chat-parsing, to which a whole reply is content."""

from collections.abc import Callable

from llmsrv.chat.conversation import Content, Delta, OutputParser


class VerbatimParser:
    """Passes text on as it is. The usual parser still reads along, to tell where reasoning ends."""

    stop_word = None  # the engine cuts the text

    def __init__(self, new_parser: Callable[[], OutputParser]) -> None:
        self._parser = new_parser()

    @property
    def is_reasoning(self) -> bool:
        return self._parser.is_reasoning

    def feed(self, text: str) -> list[Delta]:
        self._parser.feed(text)
        return [Content(text)] if text else []

    def finish(self) -> list[Delta]:
        return []
