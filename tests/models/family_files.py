"""Rebuilds each case's folder as transformers wrote it, and its GGUF file as llama.cpp's converter did.

records/NAME.json has their settings, their tensors' names and shapes, and both oracles' outputs.
test_family_oracles.py writes it. Only the tokenizer is not theirs: it is the one of tests/tiny.py.
"""

import json
import re
from pathlib import Path

import gguf
import numpy as np

from tests import tiny
from tests.models.recipes import rebuild
from tests.models.seeded_weights import seeded_tensors

RECORDS = Path(__file__).with_name("records")


def read_record(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def write_record(name, record):
    """Writes one line for each setting or tensor, so that a change is easy to read."""

    def section(part):
        if not isinstance(part, dict):
            return json.dumps(part)
        lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in part.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    sections = (f'"{key}": {section(part)}' for key, part in record.items())
    (RECORDS / f"{name}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def folder_tensors(name):
    return seeded_tensors(read_record(name)["safetensors"])


def file_tensors(name):
    sources = folder_tensors(name)
    return {key: rebuild(recipe, sources) for key, recipe in read_record(name)["gguf"].items()}


def write_folder(folder, name, *, config=None, tensors=None):
    """Returns the folder. `config` and `tensors` replace the recorded ones as a whole."""
    return tiny.save_folder(folder, config or read_record(name)["config"], tensors or folder_tensors(name), tiny.Tiny())


def write_file(path, name, weight_type="F32", *, metadata=None, tensors=None):
    """Returns the file. `metadata` and `tensors` add or replace entries, and None removes one."""

    def encode(key, values):
        is_small = values.ndim == 1 or re.search(r"bias|gate_inp|conv1d|\.conv\.|ssm_(a$|d$|norm)|position|types", key)
        kind = gguf.GGMLQuantizationType["F32" if is_small else weight_type]
        return kind, gguf.quantize(np.ascontiguousarray(values, np.float32), kind)

    named = file_tensors(name) | (tensors or {})
    encoded = {key: encode(key, values) for key, values in named.items() if values is not None}
    settings = read_record(name)["metadata"] | tiny.tokenizer_metadata(tiny.Tiny()) | (metadata or {})
    return tiny.save_gguf(path, settings, encoded)
