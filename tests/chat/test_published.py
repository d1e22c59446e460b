"""The templates that models ship with.

LLMSRV_ORACLE_PYTHON names a Python that has transformers. LLMSRV_WRITE_GOLDEN=1 rewrites golden.json from it.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, Tool
from llmsrv.chat.marking import unmarked
from llmsrv.chat.template import ChatTemplate
from tests.chat.cases import (
    FILE,
    OSLO,
    PUBLISHED,
    SINGLE,
    TOOLS,
    USER,
    accepts,
    after_shared_start,
    called,
    chat_of,
    prepare,
    published_source,
    said,
    thought,
    understood,
    written,
)

GOLDEN = Path(__file__).with_name("golden.json")
every_template = pytest.mark.parametrize("name", PUBLISHED)

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "It rains."}
AGAIN = {"role": "user", "content": "And tomorrow?"}
CALLS = called(("weather", OSLO), ("write", FILE), content="Let me see.", reasoning_content="Two steps.")
RESULTS = [{"role": "tool", "tool_call_id": f"call_{n}", "content": text} for n, text in enumerate(["Wet", "Saved"])]
CONVERSATIONS = {
    "plain": Conversation([SYSTEM, USER, ANSWER, AGAIN]),
    "no thinking": Conversation([USER], variables={"enable_thinking": False}),
    "continued": Conversation([SYSTEM, USER, ANSWER]),
    "tools": Conversation([USER], TOOLS),
    "results": Conversation([SYSTEM, USER, CALLS, *RESULTS], TOOLS),
    "next turn": Conversation([USER, CALLS, *RESULTS, ANSWER, AGAIN], TOOLS),
    "irregular": Conversation([SYSTEM, SYSTEM | {"content": "Be kind."}, USER, SYSTEM | {"content": "Hurry."}, AGAIN]),
}
TURN_END = re.compile(
    r"(<\|im_end\|>|<\|eot_id\|>|</s>|<\|tool_response>|<\|call\|>|<end_of_turn>|<\|end\|>\n|<.end.of.sentence.>).*",
    re.S,
)


class Recording(ChatTemplate):
    """Keeps what it was last asked, without a preamble's random mark, and renders it on a fixed day."""

    def render_marked(self, messages, **options):
        if "date_string" in options:
            options["date_string"] = "a fixed day"
        text = unmarked(json.dumps(messages, ensure_ascii=False))
        self.job = (self.source, json.loads(re.sub("text[0-9a-f]{16}", "text", text)), options)
        return super().render_marked(messages, strftime_now="a fixed day".format, **options)


def renderings(source):
    template = Recording(source, bos_token="<s>", eos_token="</s>")
    chat = Chat(template, {})
    for conversation in CONVERSATIONS.values():
        chat.prepare(conversation)
        _, messages, options = template.job
        options["add_generation_prompt"] = not options["continue_final_message"]
        yield template.render(messages, **options), template.job


def digest(prompts):
    return hashlib.sha256("\0".join(prompts).encode()).hexdigest()[:32]


@pytest.mark.oracle
def test_prompts_match_transformers():
    ours = {name: list(renderings(published_source(name))) for name in PUBLISHED}
    command = [os.environ.get("LLMSRV_ORACLE_PYTHON", sys.executable), Path(__file__).with_name("run_transformers.py")]
    jobs = json.dumps([job for pairs in ours.values() for _, job in pairs])
    prompts = iter(json.loads(subprocess.run(command, input=jobs.encode(), stdout=subprocess.PIPE, check=True).stdout))
    theirs = {name: [next(prompts) for _ in CONVERSATIONS] for name in PUBLISHED}
    if os.environ.get("LLMSRV_WRITE_GOLDEN"):
        GOLDEN.write_text(json.dumps({name: digest(theirs[name]) for name in PUBLISHED}, indent=1) + "\n")
    for name, pairs in ours.items():
        assert [prompt for prompt, _ in pairs] == theirs[name], name


@every_template
def test_prompts_match_the_digests_of_transformers_even_if_saved_on_windows(name):
    saved = "\ufeff" + published_source(name).replace("\n", "\r\n")
    assert digest(prompt for prompt, _ in renderings(saved)) == json.loads(GOLDEN.read_text())[name]


@every_template
def test_format_and_capabilities(name):
    chat = chat_of(name)
    assert chat.format_name == PUBLISHED[name]
    assert chat.capabilities["supports_tools"] == (PUBLISHED[name] != "generic")
    assert chat.capabilities["supports_system_role"] == ("gemma-2" not in name)


@every_template
def test_nothing_is_dropped(name):
    for label, conversation in CONVERSATIONS.items():
        prompt = chat_of(name).prepare(conversation).prompt
        expected = [message["content"] for message in conversation.messages if message is not CALLS]
        expected += [tool.description for tool in conversation.tools]
        expected += ["Bo"] if CALLS in conversation.messages else []
        assert [text for text in expected if text not in prompt] == [], label


@every_template
@pytest.mark.parametrize("controls", [True, False])
def test_round_trip(name, controls):
    calls = [("write", FILE), ("weather", OSLO)][: 1 if PUBLISHED[name] in (*SINGLE, "generic") else 2]
    message = called(*calls, reasoning_content="Hm.")
    whole = prepare(name, messages=[USER, message], add_generation_prompt=False).prompt
    for choice in ("auto", "required"):
        prepared = prepare(name, controls, tool_choice=choice)
        text = TURN_END.sub("", after_shared_start(whole, prepared.prompt.removesuffix("<think>\n")))
        if prepared.prompt.endswith("<think>\n"):
            text = text.removeprefix("<think>\n") if "</think>" in text else "Hm.</think>" + text
        assert understood(prepared, text) == ("", "Hm." if "Hm." in text else "", calls)
        assert accepts(prepared, text)


@every_template
def test_without_thinking_the_reply_is_content(name):
    prepared = chat_of(name, thinking=False).prepare(Conversation([USER], schema={"type": "integer"}))
    assert understood(prepared, "7") == ("7", "", []) and accepts(prepared, "7")
    assert not accepts(prepared, thought(PUBLISHED[name], "Hm.") + said(PUBLISHED[name], "7"))


@every_template
def test_schemas_as_clients_write_them(name):
    parts = [
        {},
        {"type": ["string", "null"], "description": None},
        {"type": "array"},
        {"type": "object", "additionalProperties": {"type": "string"}},
        {"type": "integer", "enum": [1, 2], "default": 1},
        {"oneOf": [{"type": "string", "format": "uri"}, {"type": "null"}], "default": None},
    ]
    tool = Tool("f", "", {"type": "object", "properties": {f"part{n}": part for n, part in enumerate(parts)}})
    prepared = prepare(name, tools=(tool,), tool_choice="required")
    assert all(f"part{n}" in prepared.prompt for n in range(len(parts)))
    lead = "</think>" if prepared.prompt.endswith("<think>\n") else ""
    assert accepts(prepared, lead + written(PUBLISHED[name], ("f", {"part4": 2})))


def test_each_result_follows_its_call_where_a_turn_holds_one():
    prompt = prepare("openai-gpt-oss-120b", messages=[USER, CALLS, *reversed(RESULTS)]).prompt
    assert re.findall(r'functions\.(\w+) to=assistant.*?"(\w+)"', prompt) == [("weather", "Wet"), ("write", "Saved")]


@every_template
def test_a_greeting_and_an_interrupted_call(name):
    messages = [SYSTEM, ANSWER, USER, CALLS, *RESULTS, AGAIN]
    prompt = chat_of(name, True).prepare(Conversation(messages, TOOLS)).prompt
    assert all(text in prompt for text in ("Be brief.", "It rains.", "Saved", "And tomorrow?"))
