"""Tells the engine where a chat's reasoning is, with the parser that will read the reply for the client."""

from llmsrv.chat.conversation import Content, OutputParser, Reasoning


class ParserWatch:
    def __init__(self, parser: OutputParser) -> None:
        """Takes a new parser that splits the reasoning off."""
        self._parser = parser

    @property
    def is_reasoning(self) -> bool:
        return self._parser.is_reasoning

    def feed(self, text: str) -> str | None:
        deltas = [delta for delta in self._parser.feed(text) if not isinstance(delta, Reasoning)]
        return "".join(delta.text for delta in deltas if isinstance(delta, Content)) if deltas else None
