"""The reference backend against transformers in float32.

LLMSRV_ORACLE_PYTHON names a Python that has torch and transformers. LLMSRV_WRITE_GOLDEN=1 rewrites golden.json.
"""

import json

import numpy as np
import pytest

from llmsrv.chat.template import ChatTemplate
from llmsrv.models import load_model
from tests import tiny
from tests.models import oracles
from tests.models.cases import CASES, GOLDEN, PROMPT, logits_of, sample

pytestmark = pytest.mark.oracle

MESSAGES = [{"role": "user", "content": "In 1889, which tower opened in Paris?  Réponds en français 🙂\n"}]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """For each model, its folder and what transformers makes of it."""
    root = tmp_path_factory.mktemp("oracle")
    jobs = {name: {"folder": tiny.write_safetensors(root / name, **CASES[name]), "tokens": PROMPT} for name in CASES}
    jobs["smol"] = {"folder": tiny.smol_folder(), "messages": MESSAGES}
    found = oracles.ask_transformers(jobs, root)
    oracles.write_golden(GOLDEN, {name: sample(found[name]["logits"]) for name in CASES})
    return found


@pytest.mark.parametrize("name", [*CASES, "smol"])
def test_logits_match(answers, name):
    answer = answers[name]
    difference = np.abs(logits_of(load_model(answer["folder"]), list(answer["tokens"])) - answer["logits"]).max()
    print(f"{name}: the largest difference is {difference:.1e}")
    assert difference < 1e-3


def test_prompt_and_tokens_match(answers):
    model = load_model(answers["smol"]["folder"])
    prompt = ChatTemplate(model.chat_template, bos_token="", eos_token="").render(MESSAGES)
    assert prompt == answers["smol"]["prompt"]
    assert model.tokenizer.encode(prompt, add_special=True, parse_special=True) == answers["smol"]["tokens"].tolist()


@pytest.mark.parametrize("name", CASES)
def test_golden_outputs_are_what_transformers_gives(answers, name):
    np.testing.assert_allclose(json.loads(GOLDEN.read_text())[name], sample(answers[name]["logits"]), atol=1e-4)
