"""The published templates in the folder that LLMSRV_TEST_TEMPLATES names."""

import os
from functools import cache
from pathlib import Path

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.marking import unmarked
from tests.chat.cases import compiled

_FOLDER = os.environ.get("LLMSRV_TEST_TEMPLATES")
_NAMES = sorted(path.stem for path in Path(_FOLDER).glob("*.jinja")) if _FOLDER else []

whole_corpus = pytest.mark.parametrize("name", _NAMES)


def source_of(name):
    if not _FOLDER:
        pytest.skip("LLMSRV_TEST_TEMPLATES names no folder of templates")
    return Path(_FOLDER, f"{name}.jinja").read_text(encoding="utf-8")


@cache
def chat_for(name, **options):
    return Chat(compiled(source_of(name)), {}, **options)


def prompt_of(chat, conversation):
    """Gives the prompt without building a grammar, which takes far longer."""
    last = conversation.messages[-1]
    continued = last["role"] == "assistant" and not last.get("tool_calls")
    return unmarked(chat._prompter.prompt(conversation, continued=continued))
