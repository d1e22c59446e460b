"""Reads the triggers of a lazy grammar, as llama-server takes them."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.grammar.constraint import Constraint
from llmsrv.grammar.triggers import Triggers
from llmsrv.system.errors import RequestError

_TOKEN, _WORD = 0, 1  # the other two types are regular expressions


class Trigger(Struct):
    type: Literal[0, 1, 2, 3]
    value: Annotated[str, Meta(max_length=256)] = ""
    token: int | None = None


GivenTriggers = Annotated[list[Trigger], Meta(max_length=64)]


def made_lazy(constraint: Constraint, given: list[Trigger], tokenizer: Tokenizer) -> Constraint:
    if not given:
        raise RequestError("`grammar_lazy` needs `grammar_triggers`; send at least one")
    words, tokens = [], []
    for place, trigger in enumerate(given):
        where = f"`grammar_triggers[{place}]`"
        if trigger.type == _TOKEN:
            if trigger.token is None or not 0 <= trigger.token < len(tokenizer.pieces):
                raise RequestError(f"{where} needs a `token` from 0 to {len(tokenizer.pieces) - 1}")
            tokens.append(trigger.token)
        elif trigger.type != _WORD:
            raise RequestError(f"{where} is a pattern, which is not supported; send a word (type 1) or a token (0)")
        elif not trigger.value:
            raise RequestError(f"{where} has no `value`; add the word")
        else:
            words.append(trigger.value.encode())
    return replace(constraint, triggers=Triggers(words, tokens, tokenizer.pieces))
