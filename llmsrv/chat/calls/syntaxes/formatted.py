"""Reads and enforces the calls of any `CallFormat`."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from llmsrv.chat.calls.arguments.json_object import JsonObject
from llmsrv.chat.calls.formats import CallFormat, Frame
from llmsrv.chat.calls.json_calls import json_call_grammar, read_json_call
from llmsrv.chat.calls.lark import SPACE, Lark, literal
from llmsrv.chat.calls.phrases import ANY, first_word, is_tag, words
from llmsrv.chat.calls.reader import MalformedError, Reader, Reading
from llmsrv.chat.calls.reply import CallReaders, Reply
from llmsrv.chat.calls.reply_grammar import Entry, closers, optional
from llmsrv.chat.calls.rewrites import Call, Rewrites
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.conversation import Tool


class Formatted(Syntax):
    """An `example` of a call is given if the template does not show the tools, so that the system message must."""

    def __init__(
        self,
        name: str,
        form: CallFormat,
        frame: Frame | None = None,
        rewrites: Rewrites | None = None,
        *,
        example: str = "",
    ) -> None:
        super().__init__(frame, rewrites)
        self.name, self.form, self._example = name, form, example
        self.opener, self.parallel, self.arguments = form.opener, form.parallel, form.arguments
        # Each text that opens calls, and the phrase between it and the first call.
        self._heads = {form.opener: form.head.removeprefix(form.opener)}
        if form.may_omit_opener:
            rest = self._heads[form.opener].lstrip()
            self._heads[first_word(rest)] = rest.removeprefix(first_word(rest))

    @property
    def call_texts(self) -> tuple[str, ...]:
        return self.form.texts

    def instructions(self, tools: Sequence[Tool]) -> str:
        if not self._example:
            return ""
        listed = [{"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools]
        lines = [json.dumps(entry, ensure_ascii=False) for entry in listed]
        return "\n".join(["You have these tools:", *lines, "", "To call one, write this and stop:", self._example])

    def call_readers(self, reader: Reader, reply: Reply) -> CallReaders:
        return {opener: partial(self.read_calls, reader, reply, head) for opener, head in self._heads.items()}

    def read_calls(self, reader: Reader, reply: Reply, head: str) -> Reading[None]:
        form = self.form
        yield from reader.phrase(head)
        while True:
            yield from self._read_call(reader, reply)
            yield from reader.skip_closer(form.call_closer)
            reply.keep_what_was_read()
            if not form.has_section or not (yield from self._sees_another_call(reader)):
                break
            yield from reader.phrase(form.separator + form.call_opener)
        yield from reader.skip_closer(form.section_closer)

    def _sees_another_call(self, reader: Reader) -> Reading[bool]:
        form = self.form
        yield from reader.space()
        if start := first_word(form.separator + form.call_opener) or ("{" if form.keys else ""):
            return (yield from reader.sees(start))
        return bool((yield from reader.peek())) and not (yield from reader.sees(first_word(form.section_closer)))

    def _read_call(self, reader: Reader, reply: Reply) -> Reading[None]:
        form = self.form
        if form.keys:
            yield from read_json_call(reader, reply, form.keys)
            return
        if not (name := (yield from reader.which(tuple(reply.plan.tools)))):
            raise MalformedError
        schema = reply.name_call(reader.take(len(name)))
        if form.call_id:
            yield from reader.skip_phrase(form.call_id)
        yield from reader.phrase(form.after_name)
        yield from form.arguments.read(reader, schema, reply.arguments, first_word(form.call_closer))
        reply.end_call()

    def entries(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> list[Entry]:
        form, entries = self.form, []
        for opener, head in self._heads.items():
            starts: tuple[str, ...]
            if word := first_word(head):
                starts, is_spaced = (word,), words(head)[0].space > 0
            elif ANY in head:
                starts, is_spaced = (), False
            else:
                starts, is_spaced = ("{",) if form.keys else tuple(arguments), bool(head or form.keys)
            is_usual = opener == self.opener
            calls = lark.rule(f"{lark.phrase(head)} {self.calls(lark, arguments, parallel, is_opened=is_usual)}")
            is_last = form.has_section and not form.section_closer.strip()
            entries.append(Entry(opener, calls, starts, is_spaced, is_usual and is_tag(opener), is_last))
        return entries

    def forced_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        form, ends = self.form, closers(lark, self.frame)
        opener = f"{lark.marker(self.opener)} {lark.phrase(self._heads[self.opener])}"
        calls = f"{opener} {self.calls(lark, arguments, parallel)} {ends}"
        if self.frame.answer_opener:
            calls = f"{optional(lark, self.frame.answer_opener)} {ends} {SPACE} {calls}"
        return f"({calls} {SPACE})+" if parallel and not form.has_section else calls

    def calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *, is_opened: bool = True) -> str:
        """Writes the grammar from the first call's name or JSON object to the end of its section."""
        form = self.form
        if form.keys:
            assert isinstance(form.arguments, JsonObject)
            call = f"{SPACE} {json_call_grammar(lark, arguments, form.keys, form.arguments.rules)}"
        else:
            space = SPACE if isinstance(form.arguments, JsonObject) and not form.after_name[-1:].isspace() else ""
            between = f"{optional(lark, form.call_id)} {lark.phrase(form.after_name)} {space}"
            between = lark.rule(between) if between.strip() else ""
            call = lark.choice(f"{literal(name)} {between} {rule}" for name, rule in arguments.items())
        if not form.has_section:
            return f"{call} {lark.phrase(form.call_closer.rstrip(), needs_last=is_opened)}"
        call = lark.rule(f"{call} {lark.phrase(form.call_closer)}")
        more = f"({lark.phrase(form.separator + form.call_opener)} {call})*" if parallel else ""
        closer = form.section_closer.rstrip()
        return f"{call} {more} {lark.phrase(' ' + closer.lstrip() if closer else '', needs_last=is_opened)}"


def written_calls(form: CallFormat, mark: Callable[[str], str], calls: list[Call]) -> str:
    """Writes calls as the model would, for a template that does not show them."""
    texts = []
    for place, call in enumerate(calls):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if form.keys:
            parts = {form.keys.name: name, form.keys.arguments: arguments} if form.keys.name else {name: arguments}
            body = form.arguments.written(parts)
        else:
            body = name + mark(form.after_name.replace(ANY, str(place))) + form.arguments.written(arguments)
        texts.append(mark(form.call_opener.replace(ANY, str(place))) + body + mark(form.call_closer))
    return mark(form.section_opener) + mark(form.separator).join(texts) + mark(form.section_closer)
