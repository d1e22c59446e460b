import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation
from llmsrv.chat.named_templates import TEMPLATE_NAMES, named_template
from tests.chat.cases import OSLO, TOOLS, USER, called, chat_of, compiled

ROLES = {"S": "system", "U": "user", "A": "assistant", "V": "user"}
MESSAGES = [{"role": role, "content": text} for text, role in ROLES.items()]
LLAMA2 = "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]"
PROMPTS = {
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
    "gemma": "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
    "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
    "llama2": LLAMA2,
    "llama2-sys": LLAMA2,
    "llama3": "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "mistral-v1": "<s> [INST] S\n\nU [/INST] A</s> [INST] V [/INST]",
    "mistral-v3": "<s>[INST] S\n\nU[/INST] A</s>[INST] V[/INST]",
    "mistral-v3-tekken": "<s>[INST]S\n\nU[/INST]A</s>[INST]V[/INST]",
    "mistral-v7": "<s>[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST] A</s>[INST] V[/INST]",
    "mistral-v7-tekken": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V[/INST]",
    "phi3": "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n<|user|>\nV<|end|>\n<|assistant|>\n",
    "phi4": "<|im_start|>system<|im_sep|>S<|im_end|><|im_start|>user<|im_sep|>U<|im_end|>"
    "<|im_start|>assistant<|im_sep|>A<|im_end|><|im_start|>user<|im_sep|>V<|im_end|><|im_start|>assistant<|im_sep|>",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nV</s>\n<|assistant|>\n",
}


def prompt_of(name, messages, tools=()):
    return Chat(compiled(named_template(name)), {}).prepare(Conversation(messages, tools)).prompt


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_turns(name):
    assert prompt_of(name, MESSAGES) == PROMPTS[name]
    assert prompt_of(name, MESSAGES[:3]) == PROMPTS[name][: PROMPTS[name].index("A") + 1]


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_tools_and_a_late_system_message(name):
    result = {"role": "tool", "tool_call_id": "call_0", "content": "Wet"}
    prompt = prompt_of(name, [USER, called(("weather", OSLO)), result, {"role": "system", "content": "Hurry."}], TOOLS)
    assert prompt.index("Today's weather") < prompt.index('"days": 2') < prompt.index("Wet") < prompt.index("Hurry.")


@pytest.mark.parametrize(
    "name, published", [("gemma", "google-gemma-2-2b-it"), ("phi3", "microsoft-Phi-3.5-mini-instruct")]
)
def test_same_prompt_as_the_model_s_own_template(name, published):
    assert prompt_of(name, MESSAGES) == chat_of(published).prepare(Conversation(MESSAGES)).prompt


def test_other_text_is_no_name():
    assert named_template("{{ messages }}") is None
