"""Infers a `CallFormat` by comparing how a template writes one call, two calls and a plain answer."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from llmsrv.chat.calls.arguments.json_object import JsonObject
from llmsrv.chat.calls.arguments.python import PythonCall
from llmsrv.chat.calls.arguments.tagged import CDATA, Tagged
from llmsrv.chat.calls.formats import CallFormat, Frame, JsonKeys
from llmsrv.chat.calls.inference.differences import (
    LONGEST_PHRASE,
    NotInferredError,
    common_end,
    common_start,
    cut_at,
    generalized,
    tags_in,
)
from llmsrv.chat.calls.inference.probes import IDS, KEY, NAME, OTHER_KEY, OTHER_NAME, TEXT, Probes, call, said
from llmsrv.chat.calls.phrases import ANY, TAG, first_word
from llmsrv.chat.conversation import Message

_VALUE, _OTHER_VALUE, _NUMBER = "first_value", "later_value", 73519
ARGUMENTS = {KEY: _VALUE, OTHER_KEY: _OTHER_VALUE}
_ID_PART = re.compile(f"({TAG}){ANY}")
_MOST_BRACES = 8


class Turns:
    """Cuts out of a rendering the part that the model itself would write."""

    def __init__(self, probes: Probes, frame: Frame) -> None:
        self._probes, self._frame = probes, frame
        self._before, _, after = probes.reply(said(TEXT)).partition(TEXT)
        self._after = self._unwrapped(after)
        earlier = self._unwrapped(probes.earlier_reply(said(TEXT)).partition(TEXT)[2])
        self.turn_end = next(iter(tags_in(self._after) or tags_in(earlier)), "")

    def _unwrapped(self, after: str) -> str:
        for closer in self._frame.answer_closers:
            after = after.removeprefix(closer) if after != closer else after
        return after

    def has_preambles(self, opener: str) -> bool:
        """Tells whether the text of a message comes before its calls, in the same turn."""
        before, found, _ = self._probes.reply(said(TEXT, call(NAME, ARGUMENTS))).partition(opener)
        return bool(found) and TEXT in before and not (self.turn_end and self.turn_end in before.partition(TEXT)[2])

    def calls(self, message: Message) -> str:
        """Gives the text of a message that has calls, without its header, any empty reasoning, and the turn's end."""
        text, thoughts = self._probes.reply(message), self._frame.thoughts
        header = common_start(text, self._before)
        if text.startswith(prompt := self._probes.prompt()) and len(prompt) > len(header):
            header = prompt
        head, name, rest = text.removeprefix(header).partition(NAME)
        head = head.rpartition(thoughts.closer)[2].lstrip().removeprefix(thoughts.opener)
        ending = common_end(rest, self._after)
        rest = rest.removesuffix(ending)
        if self.turn_end and self.turn_end in rest:
            rest = rest.partition(self.turn_end)[0]
        elif self.turn_end not in ending and (tags := tags_in(rest)) and _ends_turn(tags[-1], rest):
            rest = rest.removesuffix(tags[-1])
        return head + name + rest


def _ends_turn(tag: str, text: str) -> bool:
    """Tells whether the last tag of some calls ends the turn in place of the usual one, and so closes nothing."""
    return tag.startswith(("<|", "<\uff5c")) and not re.search("tool|action", tag, re.I) and text.count(tag) == 1


class _Found(NamedTuple):
    """One call in a rendering, from its name or JSON object to the end of its arguments."""

    start: int
    end: int
    form: CallFormat


def infer_format(turns: Turns, *, parallel: bool) -> CallFormat:
    """Raises NotInferredError if the calls fit no format."""
    calls = [call(name, ARGUMENTS) for name in ((NAME, OTHER_NAME) if parallel else (NAME,))]
    text = turns.calls(said("", *calls))
    first = _find_call(text, NAME, turns)
    before = _without_ids(text[: first.start])
    if not parallel:
        form = replace(first.form, call_opener=before, call_closer=text[first.end :], parallel=False)
        return _checked(form, turns)
    text = text[first.end :]
    second = _find_call(text, OTHER_NAME, turns)
    between, after = _without_ids(text[: second.start]), text[second.end :]
    opener = common_end(before, between)
    closer = common_start(between.removesuffix(opener), after)
    form = replace(
        first.form,
        section_opener=before.removesuffix(opener),
        call_opener=opener,
        after_name=generalized(first.form.after_name, second.form.after_name)[0],
        call_closer=closer,
        separator=between.removesuffix(opener).removeprefix(closer),
        section_closer=after.removeprefix(closer),
    )
    return _checked(form, turns)


def _without_ids(text: str) -> str:
    return text.replace(IDS[0], ANY).replace(IDS[1], ANY)


def _checked(form: CallFormat, turns: Turns) -> CallFormat:
    if form.opener == turns.turn_end:
        form = replace(form, trigger=form.head.rstrip())
    if (found := _ID_PART.match(form.after_name)) and tags_in(form.after_name[found.end() :]):
        form = replace(form, call_id=found[0], after_name=form.after_name[found.end() :])
    if form.keys and not form.keys.id and form.has_section:  # some templates show ids only in earlier turns
        form = replace(form, keys=form.keys._replace(id="id"))
    if len(form.opener) < 4 or not any(map(str.isalpha, form.opener)):
        raise NotInferredError("no marker opens its calls")
    if max(map(len, form.texts)) > LONGEST_PHRASE:
        raise NotInferredError("the text around its calls is too long")
    if isinstance(form.arguments, Tagged) and not first_word(form.call_closer):
        raise NotInferredError("no marker ends its arguments")
    return form


def _find_call(text: str, name: str, turns: Turns) -> _Found:
    before, rest = cut_at(text, name)
    start = len(before)
    for brace in [at for at in range(start - 1, -1, -1) if text[at] == "{"][:_MOST_BRACES]:
        value, end = _json_at(text, brace)
        if end > start and (keys := _keys_of(value, name)):
            return _Found(brace, end, CallFormat(JsonObject("\n" in text[brace:end]), keys=keys))
    after_name, _ = cut_at(rest, KEY)
    after_name, has_brace, _ = after_name.rpartition("{")
    value, end = _json_at(text, opened := start + len(name + after_name))
    if has_brace and value == ARGUMENTS:
        arguments = JsonObject("\n" in text[opened:end])
        return _Found(start, end, CallFormat(arguments, after_name=_without_ids(after_name)))
    if found := re.match(rf"""\({KEY}=(['"]){_VALUE}\1, ?{OTHER_KEY}=\1{_OTHER_VALUE}\1\)""", rest):
        return _Found(start, start + len(name) + found.end(), CallFormat(PythonCall()))
    return _find_tagged_call(text, start, name, turns)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0


def _keys_of(value: dict[str, Any], name: str) -> JsonKeys | None:
    if value == {name: ARGUMENTS}:
        return JsonKeys("", "")
    names = [key for key, part in value.items() if part == name]
    arguments = [key for key, part in value.items() if part == ARGUMENTS]
    others = [key for key in value if key not in (*names, *arguments)]
    if len(names) != 1 or len(arguments) != 1 or len(others) > 1:
        return None
    return JsonKeys(names[0], arguments[0], "".join(others), is_id_first=others == list(value)[:1])


def _find_tagged_call(text: str, start: int, name: str, turns: Turns) -> _Found:
    _, head, opener, between, _, rest = cut_at(text[start:], name, KEY, _VALUE, OTHER_KEY, _OTHER_VALUE)
    key_opener = common_end(head, between)
    closer = common_start(between.removesuffix(key_opener), rest).rstrip()
    other_text = turns.calls(said("", call(NAME, {KEY: "<\n", "whole": _NUMBER, "list": ["item"]})))
    typed_opener, string_type = generalized(opener, cut_at(other_text, "whole", str(_NUMBER))[1])
    value_opener = typed_opener.rstrip()
    if not (key_opener.strip() and value_opener and closer):
        raise NotInferredError("its arguments are not JSON, and have no markers around each")
    arguments = Tagged(
        key_opener=key_opener,
        value_opener=value_opener,
        value_closer=closer.lstrip(),
        padding=(typed_opener.removeprefix(value_opener), closer.removesuffix(closer.lstrip())),
        string_type=string_type,
        has_python_values="'item'" in other_text,
        has_cdata=CDATA in other_text,
    )
    form = CallFormat(arguments, after_name=_without_ids(head.removesuffix(key_opener)))
    return _Found(start, len(text) - len(rest) + len(closer), form)
