"""Writes the grammar of a reply that may not call any of the tools that its prompt shows."""

from collections.abc import Iterable

from llmsrv.chat.calls.formats import Frame
from llmsrv.chat.calls.lark import COLON, TEXT, Lark, either, literal
from llmsrv.chat.calls.phrases import is_tag
from llmsrv.chat.calls.reply_grammar import closers

_LONGEST_NAME = 32  # of what is looked for
_SPACE = r"/\s*/"


def text_only(lark: Lark, frame: Frame, openers: Iterable[str], names: Iterable[str], *, start: str = "") -> str:
    """Matches reasoning and text in which no call opens, and which does not begin with `start`.

    No control token can come but those of the frame. A model that is kept from its opener may go on to the call's JSON,
    or end the opener differently, so JSON that names a tool and an unfinished opener are barred too.
    """
    barred = [literal(opener[:-1] if is_tag(opener) else opener) for opener in openers]
    named = either(literal(f'"{name[:_LONGEST_NAME]}') for name in names)
    barred.append(f'"{{" {_SPACE} /"name"/ {COLON} {named}')
    limits = [TEXT, f"~({TEXT} {either(barred)} {TEXT})"]
    if start:
        limits.append(f"~({_SPACE} {literal(start)} {TEXT})")
    text = lark.terminal(" & ".join(limits))
    markers = [each for each in (*frame.thoughts[:2], frame.answer_opener) if lark.has_token(each)]
    passed = f"{either(lark.ended(text, marker) for marker in markers)}*" if markers else ""
    ends = [lark.ended(text, closer) for closer in frame.answer_closers if lark.has_token(closer)]
    return f"{passed} {either([text, *(f'{end} {closers(lark, frame)}' for end in ends)])}"
