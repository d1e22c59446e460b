"""Finds or downloads the files that a spec names, and maps them."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from llmsrv.formats.hub import repositories
from llmsrv.formats.hub.dry_run import DryRun
from llmsrv.formats.hub.file_choice import is_gguf
from llmsrv.formats.hub.progress import OnProgress
from llmsrv.models import LoadOptions, Model, load_model
from llmsrv.runtime.spec import DEFAULT_REPO, ModelSpec
from llmsrv.system.errors import NoRoomError, StartupError

log = logging.getLogger(__name__)

# Raises what the caller would raise for a model, without reading its weights.
Check = Callable[[Model], None]

_SMALLER_TYPES: dict[str | None, tuple[Literal["q8_0", "q4_0"], ...]] = {
    None: ("q8_0", "q4_0"),
    "q8_0": ("q4_0",),
    "q4_0": (),
}


def open_model(spec: ModelSpec, check: Check) -> Model:
    """Maps the model. It is downloaded only if it passes `check`."""
    options = _options(spec)
    model = load_model(_locate(spec, partial(_dry_run, options, check)), options)
    for warning in model.warnings:
        log.warning("%s", warning)
    return model


def fetch_model(spec: ModelSpec, check: Check, on_progress: OnProgress | None = None) -> Path:
    """Downloads what `open_model` would, and maps nothing."""
    return _locate(spec, partial(_dry_run, _options(spec), check), on_progress)


def _options(spec: ModelSpec) -> LoadOptions:
    return LoadOptions(spec.rope, spec.ctx_size, spec.quantize, spec.overrides)


def _dry_run(options: LoadOptions, check: Check, path: Path) -> None:
    try:
        check(load_model(path, options))
    except NoRoomError as error:
        if is_gguf(path.name):
            raise
        reason, refusal = str(error), type(error)
    else:
        return
    for kind in _SMALLER_TYPES[options.quantize]:
        gc.collect()  # the last try's tokenizer
        with suppress(StartupError):
            check(load_model(path, replace(options, quantize=kind)))
            reason += f". It would fit with --quantize {kind}"
            break
    raise refusal(reason)


def _locate(spec: ModelSpec, dry_run: DryRun, on_progress: OnProgress | None = None) -> Path:
    if spec.path:
        if repositories.is_repository(str(spec.path)) and not spec.path.parent.exists():
            raise StartupError(f"there is no such file as {spec.path}; for a model on Hugging Face, use -hf")
        return spec.path
    if spec.hf_repo is None:
        log.info("serving the tiny default model, %s; it is quick but often wrong", DEFAULT_REPO)
        log.info("for a better one, try `llmsrv -hf HuggingFaceTB/SmolLM2-1.7B-Instruct` or `llmsrv -m FILE.gguf`")
    repo = DEFAULT_REPO if spec.hf_repo is None else spec.hf_repo
    return repositories.download(
        repo, spec.hf_file, token=spec.hf_token, offline=spec.offline, dry_run=dry_run, on_progress=on_progress
    )


def locate_draft(spec: ModelSpec, dry_run: DryRun | None = None) -> Path | None:
    """Finds or downloads the draft model. Beside -hfd, -md names a file of that repository."""
    if not spec.draft_hf_repo:
        return spec.draft_model
    file = spec.draft_model.as_posix() if spec.draft_model else None
    return repositories.download(spec.draft_hf_repo, file, token=spec.hf_token, offline=spec.offline, dry_run=dry_run)
