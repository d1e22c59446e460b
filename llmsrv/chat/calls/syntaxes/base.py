"""The usual reply: reasoning, then text and calls, where a marker opens each call."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from llmsrv.chat.calls.lark import COLON, COMMA, SPACE, TEXT, Lark, either, literal, problem_with
from llmsrv.chat.calls.plan import Opening, Plan
from llmsrv.chat.calls.reader import Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.values import quoted
from llmsrv.chat.conversation import Message, Schema
from llmsrv.grammar.trials import Trials

NO_HEAD = re.compile("(?!)")


class Thoughts(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener


class Syntax(ABC):
    """A model family's way to write calls, with its parser and its grammar. Threads may share one."""

    name: ClassVar[str]
    signature: ClassVar[str]  # a regular expression for how a template writes a call to `probe`
    opener: ClassVar[str]
    markers: ClassVar[tuple[str, ...]] = ()  # what else the parser must see, where these are control tokens
    not_ends: ClassVar[tuple[str, ...]] = ()
    thoughts: ClassVar[Thoughts] = Thoughts("<think>", "</think>")
    parallel: ClassVar[bool] = True
    id_length: ClassVar[int] = 32

    @property
    def reasoning_end(self) -> str:
        """Gives the text that, forced into a reply within its reasoning, closes that and passes the grammar."""
        return self.thoughts.closer

    def adapt(self, messages: list[Message]) -> list[Message]:
        return messages

    def adapt_parameters(self, schema: Schema) -> Schema:
        """Gives a tool's parameters as the template is to see them."""
        return schema

    def open_reply(self, prompt: str, *, thinking: bool, has_tools: bool) -> tuple[str, Opening]:
        """Gives the prompt, with its reasoning closed if none is wanted, and the place where it leaves the model."""
        ending = prompt[-64:].rstrip()
        if ending.endswith(self.thoughts.opener + self.thoughts.label):
            return (
                (prompt, Opening.THINKING) if thinking else (f"{prompt}\n{self.thoughts.closer}\n\n", Opening.ANSWERING)
            )
        return prompt, Opening.ANSWERING if ending.endswith(self.thoughts.closer) else Opening.FRESH

    def read(self, reader: Reader, reply: Reply) -> Reading[None]:
        if reply.plan.opening is Opening.THINKING:
            yield from reply.read_thought(reader, self.thoughts.closer)
        elif reply.plan.opening is Opening.FRESH:
            space = yield from reader.space()
            if (yield from reader.skip(self.thoughts.opener)):
                yield from reader.skip(self.thoughts.label)
                yield from reply.read_thought(reader, self.thoughts.closer)
            else:
                reply.content(space)
        if reply.plan.tools:
            reply.content((yield from reader.space()))
            yield from self.read_answer(reader, reply)
        yield from reader.rest(reply.content)

    def read_answer(self, reader: Reader, reply: Reply) -> Reading[None]:
        if reply.plan.schema is not None and not (yield from reader.sees(self.opener)):
            return  # a marker within the answer's JSON is not a call
        while (yield from reader.until(self.opener, reply.content)):
            yield from reply.attempt(reader, self.read_calls(reader, reply), reader.take(len(self.opener)))

    @abstractmethod
    def read_calls(self, reader: Reader, reply: Reply) -> Reading[None]:
        """Reads what follows one opener."""

    def grammar(self, lark: Lark, plan: Plan) -> str | None:
        """Writes the start rule for a plan that has tools or a schema, in which `problem_with` finds nothing."""
        arguments = self.all_arguments(lark, plan)
        if plan.must_call or plan.schema is not None:
            choices = [self.forced_calls(lark, arguments, plan.parallel)] if arguments else []
            if plan.schema is not None:
                choices.append(lark.json(plan.schema))
            body = lark.rule(f"{SPACE} {either(choices)}")
        else:
            body = lark.rule(self.free_calls(lark, arguments, plan.parallel))
        if plan.opening is Opening.THINKING:
            return f"{lark.through(self.thoughts.closer)} {body}"
        if plan.opening is Opening.FRESH and plan.may_think:
            opener = self.thoughts.opener
            start = lark.marker(opener) if opener in lark.special_tokens else lark.rule(literal(opener), lazy=True)
            return f"({start} {lark.through(self.thoughts.closer)})? {body}"
        return body

    def forced_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        call = f"{lark.marker(self.opener)} {lark.rule(self.calls(lark, arguments, parallel))}"
        return f"({call} {SPACE})+" if parallel else call

    def free_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        call = f"{lark.through(self.opener)} {lark.rule(self.calls(lark, arguments, parallel))}"
        return f"({call})* {TEXT}" if parallel else f"{call} | {TEXT}"

    @abstractmethod
    def calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Writes the grammar of what follows one opener, given that of each tool's arguments."""

    def arguments(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema)

    def problem_with(self, schema: Schema, trials: Trials) -> str:
        """Says why no grammar can hold a tool's arguments to the whole schema, or nothing if one can."""
        return problem_with(lambda lark: lark.json(schema), trials)

    def may_misread(self, schema: Schema) -> bool:
        """Tells whether arguments that pass the schema's grammar can be read as a value that does not fit it."""
        return False

    def held_head(self, plan: Plan) -> re.Pattern[str] | None:
        """Gives a pattern for the start of replies whose call the grammar holds, if the parser also takes others."""
        return None

    def all_arguments(self, lark: Lark, plan: Plan) -> dict[str, str]:
        return {name: lark.rule(self.arguments(lark, schema)) for name, schema in plan.tools.items()}


def json_call_head(name: str, key: str) -> str:
    """Writes the grammar of a call's JSON up to its arguments, in the lexemes that %json would use."""
    return f'"{{" {literal(quoted("name"))} {COLON} {literal(quoted(name))} {COMMA} {literal(quoted(key))} {COLON}'
