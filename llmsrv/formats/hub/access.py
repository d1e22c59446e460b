"""Says which hub to ask, with which token, and where downloads are kept. The variables are llama-server's."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from llmsrv.system.errors import StartupError

# The first that is set decides, and the cache is this folder within it.
_CACHE_VARIABLES = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}
_USUAL_CACHE = "~/.cache/huggingface/hub"
_USUAL_ENDPOINT = "https://huggingface.co"


@dataclass(frozen=True)
class HubAccess:
    endpoint: str = field(repr=False)  # it may hold a password
    token: str | Literal[False] | None = field(repr=False)  # None lets huggingface_hub find one, and False sends none
    offline: bool
    caches: tuple[Path, ...]  # all are searched, and downloads go to the first
    cache_variable: str  # the one that would move the first

    @classmethod
    def from_environment(cls, token: str | None, *, offline: bool) -> "HubAccess":
        """Takes the values of --hf-token and --offline."""
        from huggingface_hub import constants

        own_endpoint = (os.environ.get("HF_ENDPOINT") or _USUAL_ENDPOINT).rstrip("/")
        endpoint = (os.environ.get("MODEL_ENDPOINT") or own_endpoint).rstrip("/")
        # HF_TOKEN and a stored login are for the hub that Hugging Face's tools use, and for no other.
        implicit_token: Literal[False] | None = None if endpoint == own_endpoint else False
        return cls(
            endpoint=endpoint,
            token=token or implicit_token,
            offline=offline or constants.is_offline_mode(),
            caches=tuple(dict.fromkeys([_download_cache(), Path(constants.HF_HUB_CACHE).absolute()])),
            cache_variable="LLAMA_CACHE" if os.environ.get("LLAMA_CACHE") else "HF_HUB_CACHE",
        )

    def check_endpoint(self) -> None:
        try:
            parts = urlsplit(self.endpoint)
            is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            variable = "MODEL_ENDPOINT" if os.environ.get("MODEL_ENDPOINT") else "HF_ENDPOINT"
            raise StartupError(f"{variable} is not a URL; write it like {_USUAL_ENDPOINT}, or unset it")


def _download_cache() -> Path:
    folders = (Path(base, within) for name, within in _CACHE_VARIABLES.items() if (base := os.environ.get(name)))
    return Path(os.path.expandvars(next(folders, _USUAL_CACHE))).expanduser().absolute()
