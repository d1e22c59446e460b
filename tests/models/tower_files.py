"""Rebuilds each tower case's folder, GGUF file and mmproj file from records/tower-NAME.json."""

import json

import gguf
import numpy as np

from tests import tiny
from tests.models import family_files
from tests.models.recipes import rebuild
from tests.models.tower_cases import BREAK_TOKEN, CASES

TOKENIZER = tiny.tokenizer_metadata(tiny.Tiny()) | {
    "tokenizer.ggml.tokens": ["[IMG_BREAK]" if at == BREAK_TOKEN else each for at, each in enumerate(tiny.TOKENS)]
}


def read_record(name):
    return family_files.read_record(f"tower-{name}")


def add_processor(folder, name):
    """Writes the processor's settings, and gives the tokenizer the one marker that a loader looks up."""
    (folder / "preprocessor_config.json").write_text(json.dumps(CASES[name].processor))
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace(tiny.SPECIALS[BREAK_TOKEN], "[IMG_BREAK]"))
    return folder


def write_folder(folder, name, **replaced):
    return add_processor(family_files.write_folder(folder, f"tower-{name}", **replaced), name)


def write_model(path, name):
    return family_files.write_file(path, f"tower-{name}", metadata=TOKENIZER)


def rounded(tensors):
    return {key: values.astype(np.float16).astype(np.float32) for key, values in tensors.items()}


def mmproj_tensors(name):
    """A tensor that the converter always writes in F16 has a recipe of rounded values."""
    sources = family_files.folder_tensors(f"tower-{name}")
    recipes = read_record(name)["mmproj"]
    return {key: rebuild(each, rounded(sources) if each.get("rounded") else sources) for key, each in recipes.items()}


def write_mmproj(path, name, weight_type="F32", *, metadata=None, tensors=None):
    """Returns the file. `metadata` and `tensors` add or replace entries, and None removes one."""

    def encode(values):
        kind = gguf.GGMLQuantizationType[weight_type]
        if values.ndim != 2 or values.shape[1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F32
        return kind, gguf.quantize(np.ascontiguousarray(values, np.float32), kind)

    named = mmproj_tensors(name) | (tensors or {})
    encoded = {key: encode(values) for key, values in named.items() if values is not None}
    return tiny.save_gguf(path, read_record(name)["mmproj_metadata"] | (metadata or {}), encoded)
