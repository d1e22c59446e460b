"""argparse for the subcommands, with llmsrv's one-line errors."""

import argparse
from collections.abc import Callable
from typing import NoReturn, TypeVar

from llmsrv.client.text import printable
from llmsrv.system.errors import StartupError

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{printable(message.removeprefix('argument '))}; see {self.prog} --help")


def checked(read: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a reader so that argparse shows its ValueError's message, and not one of its own."""

    def parse(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse
