"""The flags with which a subcommand reaches a running server."""

import argparse
import os
import ssl
from collections.abc import Callable

from llmsrv.cli import keys
from llmsrv.cli.subcommand import checked
from llmsrv.client.endpoint import Endpoint
from llmsrv.system.errors import StartupError

USUAL_ADDRESS = "8080"
ADDRESS_HELP = "a URL, HOST:PORT, a port or a .sock file (127.0.0.1:8080)"


def add_access_flags(add: Callable[..., object]) -> None:
    add("--api-key", metavar="KEY", default=os.environ.get("LLAMA_API_KEY", "").split(",")[0], help="[LLAMA_API_KEY]")
    add("--api-key-file", metavar="FILE", type=checked(keys.from_file), help="use this file's first key")
    add("--cacert", metavar="FILE", help="trust this PEM certificate")


def key_of(options: argparse.Namespace) -> str:
    key: str = (options.api_key_file[0].key if options.api_key_file else options.api_key).strip()
    if not key.isprintable():
        raise StartupError("the key has a line break or an invisible character; paste it again")
    return key


def endpoint_of(address: str, options: argparse.Namespace) -> Endpoint:
    def trust() -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=options.cacert)
        except OSError as error:
            cause = f"cannot use {options.cacert!r} ({error.strerror})"
            raise StartupError(f"--cacert: {cause}; give a PEM file") from error

    try:
        return Endpoint.parse(address.strip(), key_of(options), trust)
    except ValueError:
        hint = "write it like http://127.0.0.1:8080, with no user or query"
        raise StartupError(f"{address!r} is not a server's address; {hint}") from None
