"""Downloads one file that the operator names by its URL, unless an earlier start has."""

import hashlib
import logging
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from llmsrv.formats.hub.access import HubAccess
from llmsrv.system.errors import StartupError

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30


def download_url(url: str, path: Path | None, *, token: str | None, offline: bool) -> Path:
    """Gives `path`, or else a file in the cache. Messages show only the host, since a URL may hold a secret."""
    access, host = HubAccess.from_environment(token, offline=offline), urlsplit(url).hostname
    path = path or access.caches[0] / "llmsrv-urls" / f"{hashlib.sha256(url.encode()).hexdigest()[:32]}.gguf"
    if path.is_file():
        return path
    if access.offline:
        raise StartupError(
            f"the file from {host} is not in the cache, and --offline or HF_HUB_OFFLINE is set; unset that"
        )
    log.info("downloading a file from %s to %s", host, path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".unfinished-") as folder:
            _fetch(url, Path(folder, path.name), access)
            Path(folder, path.name).replace(path)
    except StartupError:
        raise
    except Exception as error:  # the client lets through the errors of its HTTP layer, which quote the URL
        if isinstance(error, OSError) and error.strerror:
            raise StartupError(f"cannot write {path} ({error.strerror}); check the room and the permissions") from error
        raise StartupError(
            f"the transfer from {host} failed ({type(error).__name__}); check the URL and the network"
        ) from error
    return path


def _fetch(url: str, path: Path, access: HubAccess) -> None:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers(token=access.token if url.startswith(f"{access.endpoint}/") else False)
    with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response:
        if not response.is_success:
            raise StartupError(f"{urlsplit(url).hostname} answered HTTP {response.status_code}; check the URL")
        with path.open("wb") as file:
            file.writelines(response.iter_bytes())
