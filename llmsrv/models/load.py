"""From a path to a model that is ready to compile."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote, unreadable
from llmsrv.formats.gguf_file import read_gguf
from llmsrv.formats.safetensors_file import INDEX_FILE, USE_UNQUANTIZED, read_safetensors
from llmsrv.formats.tokenizer import Tokenizer
from llmsrv.formats.tokenizer_folder import chat_template_from_folder, tokenizer_from_folder
from llmsrv.formats.tokenizer_gguf import chat_template_from_gguf, tokenizer_from_gguf
from llmsrv.graph import Graph, Linear
from llmsrv.graph.host import release_freed_memory
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.families import Family, find_family

_CONFIG_FILE = "config.json"
_POOLINGS: dict[int, Literal["mean", "cls", "last"]] = {1: "mean", 2: "cls", 3: "last"}  # GGUF's pooling_type


@dataclass(frozen=True)
class Model:
    name: str
    path: Path  # the GGUF file, its first shard, or the folder
    graph: Graph
    tokenizer: Tokenizer
    context_length: int
    chat_template: str | None
    pooling: Literal["none", "mean", "cls", "last"] = "none"  # of its embeddings


def load_model(path: Path) -> Model:
    """Maps a GGUF file or a safetensors folder without reading its matrices. Raises StartupError for a bad one."""
    try:
        if path.is_dir():
            model = _load_folder(path)
        elif path.name in (_CONFIG_FILE, INDEX_FILE) and path.exists():
            model = _load_folder(path.parent)
        elif path.suffix == ".safetensors" and path.exists():
            model = _load_folder(path.parent, path.name)
        else:
            model = _load_gguf(path)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from error
    release_freed_memory()  # compiling Llama 3's tokenizer frees some 150 MB
    return model


def _load_gguf(path: Path) -> Model:
    metadata, tensors = read_gguf(path)
    name, family = find_family(metadata, is_gguf=True)
    if metadata.values.get("general.type") == "adapter":
        raise BadFileError(path, "this is an adapter, not a whole model", "give the model that it was trained on")
    graph, context_length = _build(family, Checkpoint(metadata.path, name, metadata, tensors, is_gguf=True))
    tokenizer = tokenizer_from_gguf(metadata, _logit_count(graph))
    template, pooling = chat_template_from_gguf(metadata), metadata.get(f"{name}.pooling_type", int, 0)
    model = Model(metadata.path.name, metadata.path, graph, tokenizer, context_length, template)
    return replace(model, pooling=_POOLINGS[pooling]) if pooling in _POOLINGS else model


def _load_folder(folder: Path, chosen: str | None = None) -> Model:
    if not (folder / _CONFIG_FILE).exists():
        found = min(folder.glob("*.gguf"), default=None)
        mend = f"give the path of a file, such as {found}" if found else "give a whole model's folder, or a .gguf file"
        raise BadFileError(folder, f"this folder has no {_CONFIG_FILE}", mend)
    config = Fields.from_json(folder / _CONFIG_FILE)
    name, family = find_family(config, is_gguf=False)
    for key in ("quantization_config", "quantization"):
        if config.values.get(key):
            method = config.section(key).get("quant_method", str, "an unnamed method")
            raise BadFileError(config.path, f"weights quantized by {quote(method)} are not supported", USE_UNQUANTIZED)
    tensors = read_safetensors(folder, chosen)
    graph, context_length = _build(family, Checkpoint(folder, name, config, tensors, is_gguf=False))
    tokenizer = tokenizer_from_folder(folder, _logit_count(graph))
    return Model(_folder_name(folder), folder, graph, tokenizer, context_length, chat_template_from_folder(folder))


def _build(family: Family, checkpoint: Checkpoint) -> tuple[Graph, int]:
    graph = family.build(checkpoint)
    checkpoint.check_all_used()
    return graph, checkpoint.count("context_length", "max_position_embeddings")


def _logit_count(graph: Graph) -> int:
    return next(op.weight.rows for op in reversed(graph.head) if isinstance(op, Linear))


def _folder_name(folder: Path) -> str:
    """The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT, and NAME says more than COMMIT."""
    folder = Path(os.path.normpath(folder.absolute()))
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.split("--")[-1]
    return folder.name
