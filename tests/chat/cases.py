"""Tools, replies in each syntax, and a small vocabulary on which grammars run."""

import json
import operator
import os
import re
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, Tool, assemble
from llmsrv.chat.template import ChatTemplate
from llmsrv.grammar.constraint import Gate
from llmsrv.grammar.grammars import Grammars

USER = {"role": "user", "content": "Weather in Oslo?"}
WEATHER = Tool(
    "weather",
    "Today's weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "enum": ["Oslo", "Lima"], "description": "Where"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
)
WRITE = Tool(
    "write",
    "Writes a file",
    {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "append": {"type": "boolean"},
            "mode": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "tags": {"type": "array", "items": {"type": "string"}},
            "owner": {"$ref": "#/$defs/person"},
        },
        "required": ["text"],
        "$defs": {
            "person": {"type": "object", "properties": {"name": {"type": "string"}, "boss": {"$ref": "#/$defs/person"}}}
        },
    },
)
TOOLS = (WEATHER, WRITE, Tool("weather_now", "", {}))
OSLO = {"city": "Oslo", "days": 2}
FILE = {
    "text": ' 12 "é" \\ <b>\n{x}\n',
    "append": True,
    "mode": None,
    "tags": ["a", "1"],
    "owner": {"name": "Al", "boss": {"name": "Bo"}},
}

# The least that makes a template count as one of each format.
SIGNATURES = {
    "generic": "</think>",
    "hermes": '<tool_call>{"name": "probe" </think>',
    "qwen-xml": "<tool_call><function=probe> </think>",
    "llama3": '<|end_header_id|>{"name": "probe", "parameters"',
    "mistral": '[TOOL_CALLS][{"name": "probe"',
    "gemma4": "<|tool_call>call:probe{ <channel|>",
    "gpt-oss": "to=functions.probe <|end|>",
}
PUBLISHED = {
    "Qwen-QwQ-32B": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek-r1",
    "google-gemma-2-2b-it": "generic",
    "google-gemma-4-31B-it": "gemma4",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "openai-gpt-oss-120b": "gpt-oss",
}
SINGLE = ("llama3", "gpt-oss")

_MARKERS = (
    "<think> </think> <tool_call> </tool_call> <|python_tag|> [TOOL_CALLS] <|tool_call> <tool_call|> <|channel> "
    '<channel|> <|"|> <|start|> <|channel|> <|constrain|> <|message|> <|end|>'
)
# Tokens that cross from one lexeme to the next are where a grammar goes wrong.
_WORDS = ['{"', '":', '": "', '", "', '"}', '"}}', "}}\n", ">\n", "\n\n", "\n</", ".<", " to", '[{"', "name"]
PIECES = [bytes([byte]) for byte in range(256)] + [text.encode() for text in (*_WORDS, *_MARKERS.split(), "<eos>")]
EOS = len(PIECES) - 1
CONTROLS = {marker: PIECES.index(marker.encode()) for marker in _MARKERS.split()}


def published_source(name):
    if "LLMSRV_TEST_DATA" not in os.environ:
        pytest.skip("LLMSRV_TEST_DATA names no folder of templates")
    return Path(os.environ["LLMSRV_TEST_DATA"], "templates", f"{name}.jinja").read_text(encoding="utf-8")


@cache
def compiled(source):
    return ChatTemplate(source, bos_token="<s>", eos_token="</s>")


@cache
def chat_of(name, controls=True, **options):
    """`name` is a format or a published template. Without `controls`, every marker is ordinary text."""
    if name in PUBLISHED:
        source = published_source(name)
    else:
        source = SIGNATURES[name] + "{{ tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[model]"
    return Chat(compiled(source), CONTROLS if controls else {}, **options)


def prepare(name, controls=True, **fields):
    return chat_of(name, controls).prepare(Conversation(**{"messages": [USER], "tools": TOOLS} | fields))


def called(*calls, **fields):
    """An assistant's message."""
    listed = [
        {"id": f"call_{place}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for place, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | fields


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _deepseek(words):
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


def written(syntax, *calls):
    """Calls as a model of that format writes them."""

    def dump(value):
        return json.dumps(value, ensure_ascii=False)

    def one(name, arguments):
        match syntax:
            case "qwen-xml":
                values = {key: value if isinstance(value, str) else dump(value) for key, value in arguments.items()}
                tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
                return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
            case "llama3":
                return dump({"name": name, "parameters": arguments})
            case "mistral":
                return dump({"name": name, "arguments": arguments})
            case "gemma4":
                return f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>"
            case "deepseek-r1":
                return f"{_deepseek('call begin')}function{_deepseek('sep')}{name}\n```json\n{dump(arguments)}\n```"
            case "gpt-oss":
                return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dump(arguments)}"
        return f"<tool_call>\n{dump({'name': name, 'arguments': arguments})}\n</tool_call>"

    texts = [one(*call) for call in calls]
    if syntax == "deepseek-r1":
        return (
            _deepseek("calls begin") + "".join(text + _deepseek("call end") for text in texts) + _deepseek("calls end")
        )
    return f"[TOOL_CALLS][{', '.join(texts)}]" if syntax == "mistral" else "\n".join(texts)


def thought(syntax, text):
    if syntax == "gpt-oss":
        return f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant"
    return f"<|channel>thought\n{text}\n<channel|>" if syntax == "gemma4" else f"<think>\n{text}\n</think>\n\n"


def said(syntax, text):
    return f"<|channel|>final<|message|>{text}" if syntax == "gpt-oss" else text


def parse(prepared, *chunks):
    """Content, reasoning, and each call's name and text of arguments."""
    parser = prepared.parser()
    answer = assemble([delta for chunk in chunks for delta in parser.feed(chunk)] + parser.finish())
    return answer.content, answer.reasoning, [(call.name, call.arguments) for call in answer.calls]


def understood(prepared, text):
    content, reasoning, calls = parse(prepared, text)
    assert parse(prepared, *text) == (content, reasoning, calls)
    return content, reasoning, [(name, json.loads(arguments)) for name, arguments in calls]


_TOKEN = re.compile(b"|".join(re.escape(piece) for piece in sorted(PIECES, key=len, reverse=True)))


def _tokens(data):
    return [PIECES.index(piece) for piece in _TOKEN.findall(data)]


@cache
def _grammars(controls):
    control_ids = frozenset(CONTROLS.values() if controls else ())
    return Grammars(SimpleNamespace(pieces=PIECES, control_ids=control_ids, end_ids=frozenset({EOS})))


@cache
def _constraint(grammar, controls):
    return _grammars(controls).lark(grammar)


def gate_of(prepared):
    """The reply's grammar, compiled and followed by the engine's own code."""
    return Gate(_constraint(prepared.grammar, bool(prepared.visible_ids)), (), frozenset({EOS}), len(PIECES))


def allows(gate, token):
    return bool(gate.allowed[token // 32] >> token % 32 & 1)


def follows(gate, tokens):
    for token in tokens:
        if not allows(gate, token):
            return False
        gate.accept(token)
        gate.prepare()
    return True


def accepts(prepared, text):
    # A control token is always a token of its own.
    parts = re.split(f"({'|'.join(map(re.escape, CONTROLS))})", text) if prepared.visible_ids else [text]
    gate = gate_of(prepared)
    return follows(gate, [token for part in parts for token in _tokens(part.encode())]) and allows(gate, EOS)


def after_shared_start(text, other):
    return text[sum(takewhile(bool, map(operator.eq, text, other))) :]
