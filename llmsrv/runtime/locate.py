"""Finds or downloads the files that a spec names, and maps them."""

import logging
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
    if spec.path:
        if repositories.is_repository(str(spec.path)) and not spec.path.parent.exists():
            raise StartupError(f"there is no such file as {spec.path}; for a model on Hugging Face, use -hf")
        return spec.path
    if spec.hf_repo is None:
        log.info("serving the tiny default model, %s; it is quick but often wrong", DEFAULT_REPO)
        log.info("for a better one, try `llmsrv -hf bartowski/Llama-3.2-3B-Instruct-GGUF` or `llmsrv -m FILE.gguf`")
    repo = DEFAULT_REPO if spec.hf_repo is None else spec.hf_repo
    return repositories.download(repo, spec.hf_file, token=spec.hf_token, offline=spec.offline)


def locate_draft(spec: ModelSpec) -> Path | None:
    """Finds or downloads the draft model. Beside -hfd, -md names a file of that repository."""
    if not spec.draft_hf_repo:
        return spec.draft_model
    file = spec.draft_model.as_posix() if spec.draft_model else None
    return repositories.download(spec.draft_hf_repo, file, token=spec.hf_token, offline=spec.offline)
