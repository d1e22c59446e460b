"""The templates that `--chat-template` knows by name.

They hold only turns. Tools, and system messages where a format has none, are added by `Chat`.
"""

import json

from llmsrv.chat.template import CHATML

_BOS = "{{ bos_token }}"


def _template(turns: dict[str, str], *, start: str = "", reply: str = "") -> str:
    """Writes a template from each role's turn, an expression in `text`. `reply` opens the assistant's turn."""
    branches = "el".join(f"if message.role == '{role}' %}}{{{{ {turn} }}}}{{% " for role, turn in turns.items())
    return (
        f"{start}{{% for message in messages %}}{{% set text = message.content or '' %}}"
        f"{{% {branches}else %}}{{{{ raise_exception('this format has no role ' ~ message.role) }}}}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {json.dumps(reply)} }}}}{{% endif %}}"
    )


def _headed(header: str, ending: str, *, start: str = "") -> str:
    """Writes a template whose every turn is a header that names the role, and then the expression `ending`."""
    turns = {role: f"{json.dumps(header.format(role))} ~ {ending}" for role in ("system", "user", "assistant")}
    return _template(turns, start=start, reply=header.format("assistant"))


def _mistral(space: str, *, system_role: bool) -> str:
    turns = {"user": f"'[INST]{space}' ~ text ~ '[/INST]'", "assistant": f"'{space}' ~ text | trim ~ eos_token"}
    if system_role:
        turns["system"] = f"'[SYSTEM_PROMPT]{space}' ~ text ~ '[/SYSTEM_PROMPT]'"
    return _template(turns, start=_BOS)


_LLAMA2 = _template(
    {
        "system": r"bos_token ~ '[INST] <<SYS>>\n' ~ text ~ '\n<</SYS>>\n\n' if loop.first"
        " else raise_exception('the system message must come first')",
        "user": "('' if loop.index == 2 and messages[0].role == 'system' else bos_token ~ '[INST] ')"
        " ~ text | trim ~ ' [/INST]'",
        "assistant": "' ' ~ text | trim ~ ' ' ~ eos_token",
    }
)

_TEMPLATES = {
    "chatml": CHATML,
    "gemma": _template(
        {
            "user": r"'<start_of_turn>user\n' ~ text | trim ~ '<end_of_turn>\n'",
            "assistant": r"'<start_of_turn>model\n' ~ text | trim ~ '<end_of_turn>\n'",
        },
        start=_BOS,
        reply="<start_of_turn>model\n",
    ),
    "llama2": _LLAMA2,
    "llama2-sys": _LLAMA2,
    "llama3": _headed("<|start_header_id|>{}<|end_header_id|>\n\n", "text | trim ~ '<|eot_id|>'", start=_BOS),
    "mistral-v1": _template(
        {"user": "' [INST] ' ~ text ~ ' [/INST]'", "assistant": "' ' ~ text ~ eos_token"}, start=_BOS
    ),
    "mistral-v3": _mistral(" ", system_role=False),
    "mistral-v3-tekken": _mistral("", system_role=False),
    "mistral-v7": _mistral(" ", system_role=True),
    "mistral-v7-tekken": _mistral("", system_role=True),
    "phi3": _headed("<|{}|>\n", r"text ~ '<|end|>\n'"),
    "phi4": _headed("<|im_start|>{}<|im_sep|>", "text ~ '<|im_end|>'"),
    "zephyr": _headed("<|{}|>\n", r"text ~ eos_token ~ '\n'"),
}

TEMPLATE_NAMES = tuple(_TEMPLATES)


def named_template(name: str) -> str | None:
    """Gives a named template's Jinja source, or None if no template has that name."""
    return _TEMPLATES.get(name)
