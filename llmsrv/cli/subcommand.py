"""argparse for the subcommands, with llmsrv's one-line errors."""

import argparse
from collections.abc import Callable
from typing import NoReturn, TypeVar

from llmsrv.errors import StartupError

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        shown = "".join(letter if letter.isprintable() else "?" for letter in message.removeprefix("argument "))
        raise StartupError(f"{shown[:300]}; see {self.prog} --help")


def checked(read: Callable[[str], T]) -> Callable[[str], T]:
    """argparse would replace a ValueError's message with its own."""

    def parse(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse
