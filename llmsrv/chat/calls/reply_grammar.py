"""Writes the grammar of a whole reply, given that of its calls: the reasoning, the text and the wrappers."""

from typing import NamedTuple

from llmsrv.chat.calls.formats import Frame
from llmsrv.chat.calls.lark import SPACE, TEXT, Lark, either
from llmsrv.chat.calls.phrases import words
from llmsrv.chat.calls.plan import Opening, Plan


class Entry(NamedTuple):
    """One way in which calls begin."""

    opener: str
    calls: str  # the rule of what follows the opener
    starts: tuple[str, ...]  # the texts with which that begins, which tell a call from a mention of the opener
    is_spaced: bool  # white space may come before them
    is_sure: bool  # in the answer, the opener is never a mere mention
    is_last: bool  # nothing marks the end of these calls, so no text can follow them


class ReplyGrammar:
    def __init__(self, lark: Lark, plan: Plan, frame: Frame, entries: list[Entry]) -> None:
        self.lark, self.plan, self._frame, self._entries = lark, plan, frame, entries
        self._is_free = not plan.must_call and plan.schema is None

    def forced(self, calls: str) -> str:
        """Writes an answer that is these calls, or else fits the plan's schema."""
        choices = [calls] if calls else []
        if self.plan.schema is not None:
            opener = optional(self.lark, self._frame.answer_opener)
            choices.append(f"{opener} {self.lark.json(self.plan.schema)} {closers(self.lark, self._frame)}")
        return f"{SPACE} {either(choices)}"

    def free(self) -> str:
        """Writes an answer of any text, in which an opener leads to calls."""
        lark = self.lark
        passed = [lark.after_text(text) for text in self._frame.wrappers if lark.has_token(text)]
        passed += [self._mention(entry) for entry in self._entries if not entry.is_sure]
        last = [TEXT]
        for entry in self._entries:
            calls = f"{lark.through(entry.opener)} {entry.calls}"
            if self.plan.parallel and not entry.is_last:
                passed.append(calls)
            else:
                last.append(f"{calls} {closers(lark, self._frame)}")
        return f"{_repeated(passed)} {either(last)}"

    def with_reasoning(self, answer: str) -> str:
        lark, plan, opener = self.lark, self.plan, self._frame.thoughts.opener
        answer = lark.rule(answer)
        if plan.opening is Opening.THINKING:
            return self._reasoning(answer)
        if plan.opening is not Opening.FRESH or not plan.may_think:
            return answer
        start = lark.at_start(opener) if self._is_free else f"{SPACE} {lark.marker(opener)}"
        return f"{start} {self._reasoning(answer)} | {answer}"

    def _reasoning(self, answer: str) -> str:
        """Writes what follows the opener of reasoning. After a call within it, the reply may end."""
        lark, closer, entries = self.lark, self._frame.thoughts.closer, self._entries
        if not entries:
            return f"{lark.through(closer)} {answer}"
        mentions = [self._mention(entry, closer) for entry in entries]
        at_once = [f"{lark.through(each.opener)} {SPACE if each.is_spaced else ''}" for each in entries if each.starts]
        closed = lark.choice([lark.through(closer), *(f"{opened} {lark.marker(closer)}" for opened in at_once)])
        calls = lark.choice(f"{lark.through(entry.opener)} {entry.calls}" for entry in entries)
        later = _repeated([*mentions, calls] if self.plan.parallel else mentions)
        ending = f"{closed} ({answer} | {SPACE}) | {closers(lark, self._frame)} {TEXT if self._is_free else SPACE}"
        return lark.rule(f"{_repeated(mentions)} ({closed} {answer} | {calls} {later} ({ending}))")

    def _mention(self, entry: Entry, *others: str) -> str:
        """Writes text, the opener, and enough after it to show that neither a call nor one of `others` follows."""
        if not entry.starts:
            return ""
        departure = self.lark.departure([*entry.starts, *others], is_spaced=entry.is_spaced)
        return f"{self.lark.through(entry.opener)} {SPACE if entry.is_spaced else ''} {departure}"


def optional(lark: Lark, phrase: str) -> str:
    if not phrase:
        return ""
    return f"({'' if words(phrase)[0].space else SPACE} {lark.phrase(phrase)})?"


def closers(lark: Lark, frame: Frame) -> str:
    return " ".join(optional(lark, closer) for closer in frame.answer_closers)


def _repeated(choices: list[str]) -> str:
    return f"{either(filter(None, choices))}*" if any(choices) else ""
