"""Says how to install an optional part of llmsrv, in a way that works for a wheel as well as for a clone."""

import shlex
from importlib.metadata import requires


def install_command(extra: str) -> str:
    """Gives pip's command for one of pyproject.toml's extras, by the names of the packages in it."""
    needs = (each.partition("; ") for each in requires("llmsrv") or ())
    return shlex.join(["pip", "install", *(package for package, _, marker in needs if marker == f'extra == "{extra}"')])
