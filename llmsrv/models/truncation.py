"""Shortens a reranker's query and document until their prompt fits."""

from llmsrv.models.ranker import Ranker


class Truncator:
    """Makes one query's prompts, of at most `most` tokens. The longer text loses tokens first, as in transformers."""

    def __init__(self, ranker: Ranker, query: str, most: int, *, keeps_end: bool) -> None:
        self._ranker, self._most, self._keeps_end = ranker, most, keeps_end
        self._query, self._query_tokens = query, self._encode(query)
        self._room = most - len(ranker.prompt("", "")[0])

    def prompt(self, document: str, most_document_tokens: int | None = None) -> tuple[list[int], int | None]:
        """Gives what `Ranker.prompt` does. It is too long only if the model's own part of it is."""
        tokens, room = self._encode(document), self._room
        if most_document_tokens is not None and len(tokens) > most_document_tokens:
            tokens = self._cut(tokens, most_document_tokens)
            document = self._ranker.tokenizer.decode(tokens).strip("\ufffd")
        while True:
            prompt, second = self._within(max(room, 0), document, tokens)
            if len(prompt) <= self._most or room <= 0:
                return prompt, second
            room -= len(prompt) - self._most  # a text can take more tokens within a template than alone

    def _within(self, room: int, document: str, tokens: list[int]) -> tuple[list[int], int | None]:
        ranker, tokenizer = self._ranker, self._ranker.tokenizer
        lengths = len(self._query_tokens), len(tokens)
        shorter = min(*lengths, room // 2)
        shares = (shorter, room - shorter) if lengths[0] <= lengths[1] else (room - shorter, shorter)
        first, second = self._cut(self._query_tokens, shares[0]), self._cut(tokens, shares[1])
        if ranker.template:
            return ranker.prompt(
                self._query if len(first) == lengths[0] else tokenizer.decode(first).strip("\ufffd"),
                document if len(second) == lengths[1] else tokenizer.decode(second).strip("\ufffd"),
            )
        opening = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
        closing = [] if tokenizer.closing_id is None else [tokenizer.closing_id]
        first = opening + first + closing
        return first + second + closing, len(first) if ranker.tells_texts_apart else None

    def _cut(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(0, len(tokens) - count) :] if self._keeps_end else tokens[:count]

    def _encode(self, text: str) -> list[int]:
        return self._ranker.tokenizer.encode(text, add_special=False, parse_special=False)
