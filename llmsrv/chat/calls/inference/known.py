"""Lists the call formats that inference cannot reach, and names the ones that it can."""

import re
from collections.abc import Callable
from typing import NamedTuple

from llmsrv.chat.calls.arguments.gemma import GemmaObject
from llmsrv.chat.calls.arguments.json_object import JsonObject
from llmsrv.chat.calls.arguments.nested_tags import NestedTags
from llmsrv.chat.calls.arguments.python import PythonCall
from llmsrv.chat.calls.arguments.tagged import Tagged
from llmsrv.chat.calls.formats import CallFormat, Frame, JsonKeys, Thoughts
from llmsrv.chat.calls.phrases import ANY
from llmsrv.chat.calls.rewrites import Rewrites
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.calls.syntaxes.functionary import Functionary
from llmsrv.chat.calls.syntaxes.harmony import Harmony
from llmsrv.chat.calls.syntaxes.hermes import HERMES
from llmsrv.chat.calls.syntaxes.llama3 import Llama3


class Known(NamedTuple):
    name: str
    signature: str  # a regular expression for a prompt that has a call of `probe`
    form: CallFormat
    frame: Frame | None = None  # if it cannot be inferred either


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


GEMMA_THOUGHTS = Thoughts("<|channel>", "<channel|>", "thought")
_MINIMAX = "]<]minimax[>["
_MUSE_NEXT = "<|eom|><|start|>assistant"

# These replies are not laid out as reasoning, text and marked calls.
OWN_SYNTAXES: dict[str, Callable[[Frame], Syntax]] = {
    r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe", "parameters"': Llama3,
    r"to=functions\.probe": lambda frame: Harmony(),
    r">>>probe\n": lambda frame: Functionary(),
}

BEYOND_INFERENCE = (
    Known(
        "gemma4",
        r"<\|tool_call>call:probe\{",
        CallFormat(GemmaObject(), call_opener="<|tool_call>call:", call_closer="<tool_call|>", trigger="<|tool_call>"),
        # Its models sometimes end an answer with the markers of empty reasoning.
        Frame(GEMMA_THOUGHTS, reasons=True, answer_closers=("<|channel>thought\n<channel|>", "<channel|>")),
    ),
    Known(
        "kimi-k3",
        r'<\|open\|>call tool="probe"',
        CallFormat(
            Tagged('<|open|>argument key="', f'" type="{ANY}"<|sep|>', "<|close|>argument<|sep|>", ("", ""), "string"),
            section_opener="<|open|>tools<|sep|>",
            call_opener='<|open|>call tool="',
            after_name=f'" index="{ANY}"<|sep|>',
            call_closer="<|close|>call<|sep|>",
            section_closer="<|close|>tools<|sep|>",
        ),
        Frame(
            Thoughts("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
            reasons=True,
            answer_opener="<|open|>response<|sep|>",
            answer_closers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        ),
    ),
    Known(
        "minimax-m3",
        re.escape(f'{_MINIMAX}<invoke name="probe">'),
        CallFormat(
            NestedTags(_MINIMAX),
            section_opener=f"{_MINIMAX}<tool_call>\n",
            call_opener=f'{_MINIMAX}<invoke name="',
            after_name='">',
            call_closer="</invoke>\n",
            section_closer=f"{_MINIMAX}</tool_call>",
        ),
    ),
    Known(
        "muse",
        r"to=probe<\|message\|><atem:function_calls>",
        CallFormat(
            Tagged('\n<atem:parameter name="', '">', "</atem:parameter>"),
            call_opener='<atem:function_calls>\n<atem:invoke name="',
            after_name='">',
            call_closer="\n</atem:invoke>\n</atem:function_calls>",
        ),
        Frame(
            Thoughts("to=self<|message|>", _MUSE_NEXT),
            reasons=True,
            answer_opener=f"to={ANY}<|message|>",
            answer_closers=(_MUSE_NEXT,),
        ),
    ),
)

# A template that writes these markers gets the format even if it garbles some values in a history.
USUAL = (
    Known("hermes", r'<tool_call>\s*\{"name": ?"probe"', HERMES),
    Known(
        "qwen-xml",
        r"<tool_call>\s*<function=probe>",
        CallFormat(
            Tagged("\n<parameter=", ">", "</parameter>", padding=("\n", "\n")),
            call_opener="<tool_call>\n<function=",
            after_name=">",
            call_closer="\n</function>\n</tool_call>",
        ),
    ),
    Known(
        "mistral",
        r'\[TOOL_CALLS\] ?\[\{"name": "probe"',
        CallFormat(JsonObject(), "[TOOL_CALLS][", keys=JsonKeys(id="id"), separator=", ", section_closer="]"),
    ),
)

# These templates write no calls, or broken ones. The signature is for their source, and llmsrv writes the calls.
UNWRITTEN = (
    Known(
        "lfm2",
        r'"List of tools: (<\|tool_list_start\|>)?\["',
        CallFormat(PythonCall(), "<|tool_call_start|>[", separator=", ", section_closer="]<|tool_call_end|>"),
    ),
    Known(
        "granite",
        r"<\|tool_call\|> followed by a JSON list",
        CallFormat(JsonObject(), "<|tool_call|>[", keys=JsonKeys(), separator=", ", section_closer="]"),
    ),
    Known(
        "deepseek-r1",
        re.escape(f"{_deepseek('tool call begin')}' + tool['type']"),
        CallFormat(
            JsonObject(),
            section_opener=_deepseek("tool calls begin"),
            call_opener=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}",
            after_name="\n```json\n",
            call_closer=f"\n```{_deepseek('tool call end')}",
            separator="\n",
            section_closer=_deepseek("tool calls end"),
        ),
    ),
)

# What the histories of these formats need, even if their templates take others without complaint.
REWRITES = {
    "mistral": Rewrites(ids="short"),
    "kimi-k2": Rewrites(ids="indexed"),
    "gemma4": Rewrites(preambles_as_reasoning=True),  # its template would put them after the results
}
# The models of these formats sometimes leave out the first marker of a call.
OPENER_OMITTED = frozenset({"qwen-xml", "kimi-k2"})

# Each pattern is for the start of a format's own texts, joined.
_NAMES = {
    r"<tool_call>\s*<function=": "qwen-xml",
    r"<tool_call>.*<arg_key>": "glm",
    r"<tool_call>\s*</tool_call>": "hermes",
    r"\[TOOL_CALLS\].*\[ARGS\]": "mistral-args",
    r"\[TOOL_CALLS\]": "mistral",
    r"<.DSML.": "deepseek-dsml",
    r"<.tool.calls.begin.>.*```": "deepseek-r1",
    r"<.tool.calls.begin.>": "deepseek-v3",
    r"<\|tool_calls_section_begin\|>": "kimi-k2",
    r"<\|tool_call_start\|>": "lfm2",
    r"<\|START_ACTION\|>": "cohere",
    r"Action:": "command-r",
    r"<seed:tool_call>": "seed-xml",
    r"<minimax:tool_call>": "minimax-m2",
    r"<tool_calls:": "hunyuan",
    r"<\|tools_prefix\|>": "apertus",
    r"<\|tool_calls\|><\|tool_call:begin\|>": "solar",
    r"(<\|message_sep\|>\s*|<\|)function.call": "gigachat",
    r"<function name=": "minicpm",
    r"<function=": "function-tag",
    r"functools": "firefunction",
}


def name_of(form: CallFormat) -> str:
    """Names a format for the family that it comes from, or else for its class."""
    text = "".join(form.texts)
    if name := next((name for pattern, name in _NAMES.items() if re.match(pattern, text, re.S)), ""):
        return name
    if form.keys:
        return "json-list" if form.head.rstrip().endswith("[") else "json"
    return {JsonObject: "named-json", PythonCall: "python"}.get(type(form.arguments), "tagged")
