"""The parser for --skip-chat-parsing, to which a whole reply is content."""

from llmsrv.chat.conversation import Content, Delta


class VerbatimParser:
    def feed(self, text: str) -> list[Delta]:
        return [Content(text)] if text else []

    def finish(self) -> list[Delta]:
        return []
