"""`llmsrv pull` downloads a model."""

import os

from llmsrv.cli.logs import start_logging
from llmsrv.cli.parse import Caller, parse_settings
from llmsrv.cli.subcommand import Parser
from llmsrv.client.text import printable
from llmsrv.runtime.pull import pull
from llmsrv.system.errors import StartupError


def parser() -> Parser:
    return Parser(
        prog="llmsrv pull",
        usage="llmsrv pull OWNER/REPO[:QUANT] [the server's flags]",
        description="Download what `llmsrv -hf` would with the same flags, such as -hff, -hft, -hfd and --no-mmproj. "
        "Run it again to resume.",
    )


def main(arguments: list[str]) -> None:
    command = parser()
    own, others = command.sort_out(arguments)
    command.parse_args(own)
    settings = parse_settings(others, os.environ, Caller(command.prog, command.flag_names(), lambda name: "-hf"))
    if settings.is_router or not settings.model.hf_repo:
        raise StartupError("llmsrv pull takes one model; name it as OWNER/REPO[:QUANT]")
    start_logging(settings.log)
    print(printable(str(pull(settings.model)), 4096))
