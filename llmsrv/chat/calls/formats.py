"""Describes as data how a model lays out its reply. The texts are phrases, as `phrases.py` reads them."""

from dataclasses import dataclass
from typing import NamedTuple

from llmsrv.chat.calls.arguments.base import Arguments
from llmsrv.chat.calls.phrases import first_word


class Thoughts(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener


THINK = Thoughts("<think>", "</think>")


@dataclass(frozen=True)
class Frame:
    """The markers of a reply's reasoning, and the wrappers of its answer, which a client never sees."""

    thoughts: Thoughts = THINK
    reasons: bool = False  # the template has these markers, so a grammar lets the model reason
    answer_opener: str = ""
    answer_closers: tuple[str, ...] = ()

    @property
    def wrappers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.answer_opener, *self.answer_closers)))


class JsonKeys(NamedTuple):
    """The keys of a call that is one JSON object. With no key for the name, the name is the key of the arguments."""

    name: str = "name"
    arguments: str = "arguments"
    id: str = ""
    is_id_first: bool = False


@dataclass(frozen=True)
class CallFormat:
    """How a model writes calls. The fields from `section_opener` to `section_closer` are in the order of the text."""

    arguments: Arguments
    section_opener: str = ""
    call_opener: str = ""
    keys: JsonKeys | None = None  # if given, the name and the arguments are one JSON object
    call_id: str = ""  # follows the name, unless the model leaves it out
    after_name: str = ""
    call_closer: str = ""
    separator: str = ""
    section_closer: str = ""
    parallel: bool = True
    trigger: str = ""  # the opener, where the first word would not tell a call from the end of the turn
    may_omit_opener: bool = False  # its models sometimes begin with the word after the opener

    @property
    def head(self) -> str:
        """Gives all that comes before the first call's name or JSON object."""
        return (self.section_opener + self.call_opener).lstrip()

    @property
    def opener(self) -> str:
        """Gives the text by which calls are found in a reply."""
        return self.trigger or first_word(self.head)

    @property
    def has_section(self) -> bool:
        return bool((self.section_opener + self.separator + self.section_closer).strip())

    @property
    def texts(self) -> tuple[str, ...]:
        ends = (self.call_closer, self.separator, self.section_closer)
        return (self.head, self.call_id, self.after_name, *self.arguments.texts, *ends)
