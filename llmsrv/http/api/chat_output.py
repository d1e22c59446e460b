"""Turns a chat's updates into deltas, and those into the blocks of a response or a message."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llmsrv.chat.conversation import CallArguments, CallStart, Content, Delta
from llmsrv.engine.request import Finished, Token
from llmsrv.http.api.chat_logprobs import ChatLogprobs, Scored
from llmsrv.http.api.chats import ChatJob
from llmsrv.http.api.logprobs import Entry, TokenPlaces


class ChoiceReader:
    """Parses one choice, streamed or not."""

    def __init__(self, job: ChatJob) -> None:
        self.has_calls = False
        self._parser = job.prepared.parser()
        self._streamed = job.request.stream
        self._logprobs = None
        if job.request.logprobs is not None:
            places = TokenPlaces(job.request, job.tokenizer, job.account)
            self._logprobs = ChatLogprobs(places, inline_reasoning=job.prepared.inline_reasoning)

    @property
    def held_bytes(self) -> int:
        return self._logprobs.places.held_bytes if self._logprobs else 0

    def read(self, update: Token | Finished) -> list[Delta]:
        if isinstance(update, Token):
            return self._noted(self._parser.feed(update.text))
        return self._noted(self._parser.feed("" if self._streamed else update.text) + self._parser.finish())

    def read_scored(self, update: Token | Finished) -> list[Scored]:
        """Does what `read` does, and gives the deltas their log-probabilities if the request asks for them."""
        logprobs = self._logprobs
        if logprobs is None:
            return [Scored(delta, []) for delta in self.read(update)]
        if isinstance(update, Token):
            if update.logprobs:
                logprobs.places.add(update.logprobs)
            return logprobs.score(update.text, self.read(update))
        scored = []
        for text in logprobs.places.tokens_of(update):
            scored += logprobs.score(text, self._noted(self._parser.feed(text)))
        return scored + logprobs.score("", self._noted(self._parser.finish())) + logprobs.rest()

    def _noted(self, deltas: list[Delta]) -> list[Delta]:
        self.has_calls = self.has_calls or CallStart in map(type, deltas)
        return deltas


@dataclass
class Block:
    """A run of one kind of output: an item of a response, or a content block of a message."""

    index: int
    kind: Literal["text", "reasoning", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Entry] = field(default_factory=list)  # of a text

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    what: Literal["opened", "grew", "closed"]
    block: Block
    text: str = ""
    logprobs: Sequence[Entry] = ()


class BlockReader(ChoiceReader):
    def __init__(self, job: ChatJob) -> None:
        super().__init__(job)
        self.blocks: list[Block] = []

    def changes(self, update: Token | Finished) -> list[BlockChange]:
        changes = []
        for delta, entries in self.read_scored(update):
            if isinstance(delta, CallStart):
                changes += self._open(Block(len(self.blocks), "call", delta.id, delta.name))
                continue
            if not isinstance(delta, CallArguments):
                kind: Literal["text", "reasoning"] = "text" if isinstance(delta, Content) else "reasoning"
                if not self.blocks or self.blocks[-1].kind != kind:
                    changes += self._open(Block(len(self.blocks), kind))
            self.blocks[-1].pieces.append(delta.text)
            if isinstance(delta, Content):
                self.blocks[-1].logprobs += entries
            changes.append(BlockChange("grew", self.blocks[-1], delta.text, entries))
        if isinstance(update, Finished):
            if not self.blocks:  # clients look for a text even in an empty reply
                changes += self._open(Block(0, "text"))
            changes.append(BlockChange("closed", self.blocks[-1]))
        return changes

    def _open(self, block: Block) -> list[BlockChange]:
        closed = [BlockChange("closed", last) for last in self.blocks[-1:]]
        self.blocks.append(block)
        return [*closed, BlockChange("opened", block)]
