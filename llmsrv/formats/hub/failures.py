"""Puts a failed download into one line that names the cause and the fix."""

import errno
import re

from llmsrv.formats.hub.access import HubAccess

_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_MOST_DETAIL = 200


def explain(error: Exception, repo: str, access: HubAccess, cached_files: list[str]) -> str:
    from huggingface_hub import errors

    endpoint, move_cache = _URL_PASSWORD.sub("", access.endpoint), f"set {access.cache_variable} to"
    instead = f", or name a cached file with --hf-file ({', '.join(cached_files)})" if cached_files else ""
    give_token = "set HF_TOKEN"
    if access.token is False:
        give_token = "give --hf-token, since HF_TOKEN is not sent to MODEL_ENDPOINT"
    elif access.token:
        give_token = "correct --hf-token"
    match error:
        case errors.GatedRepoError():
            return f"it is gated; accept its terms at {endpoint}/{repo}, then {give_token}"
        case errors.RepositoryNotFoundError():
            return f"there is no such repository, or it is private; check the name, or {give_token}"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return f"the hub refused access (HTTP {error.response.status_code}); check the name, or {give_token}"
        case errors.HfHubHTTPError():
            return f"the hub answered HTTP {error.response.status_code}; try again later{instead}"
        case errors.OfflineModeIsEnabled():
            return (
                f"what was asked for is not in the cache, and --offline or HF_HUB_OFFLINE is set; unset that{instead}"
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the disk that holds {access.caches[0]} is full; make room, or {move_cache} another folder"
        case OSError(filename=str()):
            return f"{error.filename} cannot be written ({error.strerror}); {move_cache} a writable folder"
    return f"the transfer from {endpoint} failed ({detail(error)}); check the network and try again{instead}"


def detail(error: Exception) -> str:
    return _URL_PASSWORD.sub("", " ".join(str(error).split()))[:_MOST_DETAIL] or type(error).__name__
