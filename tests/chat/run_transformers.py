"""Renders jobs with transformers. Reads a JSON list from stdin and writes a JSON list of prompts."""

import json
import sys
from types import SimpleNamespace

from transformers.utils import chat_template_utils

chat_template_utils.datetime = SimpleNamespace(now=lambda: SimpleNamespace(strftime=lambda layout: "a fixed day"))


def render(source, messages, options):
    prompts, _ = chat_template_utils.render_jinja_template(
        [messages],
        chat_template=source,
        bos_token="<s>",
        eos_token="</s>",
        **options,
    )
    return prompts[0]


json.dump([render(*job) for job in json.load(sys.stdin)], sys.stdout)
