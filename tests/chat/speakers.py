"""Stands in for a model that says what its template writes, over a vocabulary with or without control tokens."""

import json
import re
from functools import cache
from types import SimpleNamespace

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, Tool
from llmsrv.grammar.constraint import Gate
from llmsrv.grammar.grammars import Grammars
from tests.chat.cases import USER, after_shared_start, called, compiled, parse

TEXT = {"type": "string", "description": "Any"}
WHOLE = {"type": "integer", "description": "Any"}
PLACE = {"type": "object", "description": "Any", "properties": {"line": WHOLE, "name": TEXT}, "required": ["line"]}
PARAMETERS = {
    "path": TEXT,
    "text": TEXT,
    "count": WHOLE,
    "ratio": {"type": "number", "description": "Any"},
    "force": {"type": "boolean", "description": "Any"},
    "mode": TEXT | {"enum": ["r", "rw"]},
    "place": PLACE,
    "places": {"type": "array", "description": "Any", "items": PLACE},
}
TOOLS = (
    Tool("edit", "Edits", {"type": "object", "properties": PARAMETERS, "required": ["path"]}),
    Tool("edit_all", "Edits all", {"type": "object", "properties": {}, "required": []}),
)
# Nothing here is in the schema's order, or in the alphabet's.
EDIT = {
    "places": [{"name": "12", "line": 1}, {"line": -2}],
    "mode": "rw",
    "text": ' it\'s "é" \\ <b>&\n\t{x: [1]}\n',
    "force": True,
    "path": "7",
    "ratio": 2.5,
    "place": {"name": "", "line": 3},
    "count": 20,
}
SHORT = ("edit", {"path": "a"})

_TAG = re.compile(r"\]<\]\w+\[>\[|<[^<>\s=]{3,40}>|\[/?[A-Z_]{4,}\]|.DSML.")
_TURN_END = re.compile(
    r"(<\|(im_end|eot_id|eom_id|eot|call|return|calls|END_OF_TURN_TOKEN|end_of_msg|end_of_text|role_end|assistant_end)\|>"
    r"|<\|tool_response>|<turn\|>|</s>|<seed:eos>|<.end.of.sentence.>|<end_of_(sentence|turn)>|\[e~\[|<SPECIAL_12>|<sep>"
    r"|</assistant>|<.hy_eos|\n<\|end\|>|<\|end\|>\n|<\|message_sep\|>\s*$|<\|START_OF_TURN_TOKEN\|>).*",
    re.S,
)


@cache
def _plain_chat(source):
    return Chat(compiled(source), {})


class Speaker:
    def __init__(self, source, *, controls):
        """With `controls`, each tag in the template's replies is a control token."""
        self.chat = _plain_chat(source)
        self.pieces = [bytes([byte]) for byte in range(256)] + [b'{"', b'":', b'"}', b">\n", b"\n<", b"><", b"</"]
        sample = self.said(called(("edit", {"path": "a", "count": 1}), reasoning_content="Hm."))
        sample += self.said({"role": "assistant", "content": "Yes."}) + "".join(self.chat._syntax.thoughts)
        self.tags = sorted(set(_TAG.findall(sample)) - {"<path>", "</path>", "<count>", "</count>"}) if controls else []
        first = len(self.pieces)
        self.pieces += [text.encode() for text in (*self.tags, "\0eos")]
        self.eos = len(self.pieces) - 1
        if controls:
            self.chat = Chat(compiled(source), {tag: first + at for at, tag in enumerate(self.tags)})
        ids = {"control_ids": frozenset(range(first, self.eos)), "end_ids": frozenset({self.eos})}
        self._grammars, self._constraints = Grammars(SimpleNamespace(pieces=self.pieces, **ids)), {}
        self._ids = {piece: token for token, piece in enumerate(self.pieces)}
        self._token = re.compile(b"|".join(map(re.escape, sorted(self.pieces, key=len, reverse=True))))

    def prepare(self, **fields):
        return self.chat.prepare(Conversation(**{"messages": [USER], "tools": TOOLS} | fields))

    def _prompt(self, *messages, **fields):
        conversation = Conversation([USER, *messages], TOOLS, **fields)
        text = self.chat._prompter.prompt(conversation, continued=False)
        return re.sub("[\ud800\ud801]", "", text).rpartition(USER["content"])[2]

    def said(self, message):
        """Gives what the model writes after its prompt for this message. Reasoning that the prompt opens is closed."""
        opener, closer, _ = self.chat._syntax.thoughts
        prompt, whole = self._prompt(), self._prompt(message, add_generation_prompt=False)
        header, opened, inside = prompt.partition(opener)
        if "Write 'Action:'" in header:  # Command R+ has this instruction only in its last turn
            header = whole[: whole.index("<|CHATBOT_TOKEN|>")] + "<|CHATBOT_TOKEN|>"
        text = _TURN_END.sub("", after_shared_start(whole, header)).rstrip()
        if closer in inside:
            return text.rpartition(closer)[2]
        if opened:
            text = text.lstrip().removeprefix(opener)
            return text if closer in text else closer + text
        return text

    def calling(self, *calls, **fields):
        return self.said(called(*calls, **fields))

    def _constraint(self, prepared):
        if prepared.grammar not in self._constraints:
            self._constraints[prepared.grammar] = self._grammars.lark(prepared.grammar)
        return self._constraints[prepared.grammar]

    def gate(self, prepared):
        return Gate(self._constraint(prepared), (), frozenset({self.eos}), len(self.pieces))

    def tokens(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, self.tags)) or '(?!)'})", text)
        return [self._ids[piece] for part in parts for piece in self._token.findall(part.encode())]

    def accepts(self, prepared, text):
        matcher = self._constraint(prepared).start.deep_copy()
        return matcher.consume_tokens(self.tokens(text)) and matcher.is_accepting()

    def heard(self, prepared, text):
        """Parses a reply without the control tokens that the engine would hide, whole and cut in several ways."""
        for tag in self.tags:
            text = text if self._ids[tag.encode()] in prepared.visible_ids else text.replace(tag, "")
        content, reasoning, calls = parse(prepared, text)
        for size in (1, 3):
            chunks = [text[at : at + size] for at in range(0, len(text), size)]
            assert parse(prepared, *chunks) == (content, reasoning, calls)
        return content.strip(), reasoning, [(name, json.loads(arguments)) for name, arguments in calls]

    def thought(self, prepared, text):
        """Gives the start of a reply whose reasoning is still open, or None if the prompt has closed that."""
        opener, _, label = self.chat._syntax.thoughts
        if self.chat.format_name == "gpt-oss":
            return f"<|channel|>analysis<|message|>{text}"
        if prepared.parser().is_reasoning:
            return text
        parser = prepared.parser()
        parser.feed(opener + label + text)
        return opener + label + text if parser.is_reasoning else None

    def after_reasoning(self, text):
        return text.rpartition(self.chat._syntax.thoughts.closer)[2]


def check_calls(speaker):
    """Checks that what a template writes for calls and for an answer parses back and passes the grammar."""
    free, forced = speaker.prepare(), speaker.prepare(tool_choice="required")
    cases = [[("edit", EDIT)], [("edit_all", {})]]
    if speaker.chat.capabilities["supports_parallel_tool_calls"]:
        cases.append([SHORT, ("edit_all", {}), SHORT])
    for calls in cases:
        text = speaker.calling(*calls, reasoning_content="Hm.")
        for prepared in (free, forced):
            assert speaker.heard(prepared, text) == ("", "Hm." if "Hm." in text else "", calls), text
            assert speaker.accepts(prepared, text), text
    for wrong in ({"count": 1}, EDIT | {"mode": "x"}, EDIT | {"place": {"name": "a"}}, EDIT | {"wind": 1}):
        assert not speaker.accepts(free, speaker.calling(("edit", wrong))), wrong
    twice = speaker.calling(("edit", {"path": "a", "text": "b"})).replace("text", "path")
    assert not speaker.accepts(free, twice)
    text = speaker.said({"role": "assistant", "content": "It rains.", "reasoning_content": "Hm."})
    assert speaker.heard(free, text) == ("It rains.", "Hm." if "Hm." in text else "", []), text
    assert speaker.heard(speaker.prepare(tools=()), text)[0] == "It rains."
    assert speaker.accepts(free, text) and not speaker.accepts(forced, text), text
    shaped, text = speaker.prepare(schema={"type": "array"}), speaker.said({"role": "assistant", "content": "[1]"})
    assert speaker.heard(shaped, text) == ("[1]", "", []) and speaker.accepts(shaped, text), text


def check_reasoning(speaker):
    """Checks reasoning that is closed, that a call ends, and that mentions or drafts a call."""
    free, forced, syntax = speaker.prepare(), speaker.prepare(tool_choice="required"), speaker.chat._syntax
    call = speaker.after_reasoning(speaker.calling(SHORT))
    answer = speaker.after_reasoning(speaker.said({"role": "assistant", "content": "No."}))
    start, end = speaker.thought(free, "Hm. "), syntax.reasoning_end
    if start is None:
        return
    cut = [USER, {"role": "assistant", "content": "", "reasoning_content": "Hm."}]
    resumed = speaker.prepare(messages=cut, tools=(), continues=True, continues_reasoning=True)
    assert re.sub(r"\s", "", resumed.prompt).endswith(re.sub(r"\s", "", start))
    assert speaker.heard(resumed, f" So.{end}{answer}") == ("No.", " So.", [])
    bare = call[call.index(syntax.opener) :]
    replies = {start + end + answer: ("No.", "Hm.", []), start + end + call: ("", "Hm.", [SHORT])}
    if syntax.name == "gpt-oss":
        replies[f"{start}<|start|>assistant{call}"] = ("", "Hm.", [SHORT])
    else:
        replies[start + bare] = ("", "Hm.", [SHORT])
        for mention in (f"{syntax.opener} is a marker.", f"`{syntax.opener}`", syntax.opener):
            replies[start + mention + end + answer] = ("No.", f"Hm. {mention}", [])
    for text, expected in replies.items():
        assert speaker.heard(free, text) == expected, text
        assert speaker.accepts(free, text) and speaker.accepts(forced, text) == bool(expected[2]), text
    wrong = speaker.after_reasoning(speaker.calling(("edit", {"count": 1})))
    assert not speaker.accepts(free, start + wrong[wrong.index(syntax.opener) :])
