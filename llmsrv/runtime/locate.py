"""Finds or downloads the files that a spec names, and maps them."""

import logging
import os
from pathlib import Path

from llmsrv.formats.hub import repositories
from llmsrv.models import LoadOptions, Model, load_model
from llmsrv.runtime.spec import DEFAULT_REPO, ModelSpec
from llmsrv.system.errors import StartupError

log = logging.getLogger(__name__)


def open_model(spec: ModelSpec) -> Model:
    model = load_model(_locate(spec), LoadOptions(spec.rope, spec.ctx_size, spec.quantize))
    for warning in model.warnings:
        log.warning("%s", warning)
    return model


def _locate(spec: ModelSpec) -> Path:
    # huggingface_hub reads these when it is imported, which it has not been yet.
    if spec.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    if spec.hf_token:
        os.environ["HF_TOKEN"] = spec.hf_token
    if spec.path:
        if repositories.is_repository(str(spec.path)) and not spec.path.parent.exists():
            raise StartupError(f"there is no such file as {spec.path}; for a model on Hugging Face, use -hf")
        return spec.path
    if spec.hf_repo is None:
        log.info("serving the tiny default model, %s; it is quick but often wrong", DEFAULT_REPO)
        log.info("for a better one, try `llmsrv -hf HuggingFaceTB/SmolLM2-1.7B-Instruct` or `llmsrv -m FILE.gguf`")
    return repositories.download(DEFAULT_REPO if spec.hf_repo is None else spec.hf_repo, spec.hf_file)
