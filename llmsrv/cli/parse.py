"""Turns the command line and the environment into Settings. Flags beat variables."""

import argparse
import difflib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from llmsrv import __version__
from llmsrv.cli import values
from llmsrv.cli.commands import COMMANDS, module_of
from llmsrv.cli.flags import GROUPS, Flag
from llmsrv.cli.model_flags import MODEL_FIELDS, SOURCE_FIELDS, Use, gathered, spec_of, split_by_model, take
from llmsrv.cli.other_flags import (
    NEEDLESS_SWITCHES,
    NEEDLESS_VARIABLES,
    NEEDLESS_WITH_MODE,
    NEEDLESS_WITH_VALUE,
    REFUSED,
)
from llmsrv.cli.pool_flags import POOL_FLAGS, take_pool_flags
from llmsrv.cli.presets import PRESETS
from llmsrv.cli.settings import LogSettings, RouterSettings, ServerSettings, Settings
from llmsrv.http.cors import Cors
from llmsrv.runtime.spec import DEFAULT_REPO
from llmsrv.system.cpus import CpuWish
from llmsrv.system.errors import StartupError

_FLAGS = [flag for group in GROUPS.values() for flag in group]
_BY_NAME = {name: flag for flag in _FLAGS for name in f"{flag.names} {flag.off_names}".split()} | POOL_FLAGS
_BY_VARIABLE = {name: flag for flag in _FLAGS for name in flag.variables} | {
    f"LLAMA_ARG_NO_{flag.env}": flag for flag in _FLAGS if flag.off_names
}


class Answered(Exception):  # noqa: N818
    """The command line asked for this text, and not for a server."""


class Caller(NamedTuple):
    """A command that takes the server's flags beside its own, and may take a model's name with no flag."""

    name: str = "llmsrv"
    flags: tuple[str, ...] = ()
    flag_for_model: Callable[[str], str] | None = None


_SERVER = Caller()


def parse_settings(arguments: list[str], environment: Mapping[str, str], caller: Caller = _SERVER) -> Settings:
    needless: list[str] = []
    if environment.get("AIP_MODE") == "PREDICTION":
        raise StartupError("AIP_MODE is not supported: llmsrv has no /predict route for Vertex AI; unset it")
    uses = list(_from_arguments(arguments, needless, caller))
    used = {flag for flag, _ in uses}
    of_variables = list(_from_environment(environment, used, needless))
    model_flags = split_by_model(of_variables, uses)
    model = spec_of(model_flags.of_variables, model_flags.shared, *model_flags.named[:1])
    given = gathered([use for use in (*uses, *of_variables) if use[0].field not in MODEL_FIELDS])
    server = ServerSettings(cors=Cors(**take(given, Cors, "cors.")), **take(given, ServerSettings))
    router, log = RouterSettings(**take(given, RouterSettings)), LogSettings(**take(given, LogSettings))
    cpus = CpuWish(**take(given, CpuWish, "cpus."))
    take_pool_flags(given, cpus)
    unknown = tuple(name for name in sorted(environment) if name.startswith("LLAMA_ARG_") and not _is_known(name))
    return Settings(
        server, model, router, model_flags, log, cpus, needless=tuple(dict.fromkeys(needless)), unknown=unknown, **given
    )


def read_setting(key: str, text: str | None, needless: list[str]) -> list[Use]:
    """Reads one flag, with or without its dashes, or one variable. A switch needs no `text`."""
    if _is_known(key.upper()):
        if not text and (flag := _BY_VARIABLE.get(key.upper())) and flag.value_name:
            raise StartupError(f"{key} needs a value; see llmsrv --help")
        return list(_from_environment({key.upper(): text or "on"}, set(), needless))
    bare = key.lstrip("-").replace("_", "-")
    spellings = [dashes + each for each in (bare, bare.lower()) for dashes in ("--", "-")]
    known = {*_BY_NAME, *NEEDLESS_SWITCHES, *NEEDLESS_WITH_VALUE, *NEEDLESS_WITH_MODE, *REFUSED}
    if (name := next((each for each in spellings if each in known), None)) is None:
        close = difflib.get_close_matches(spellings[2], _BY_NAME, 1, 0.8)
        hint = f"try {close[0].lstrip('-')}, or " if close else ""
        raise StartupError(f"{key[:80]!r} is not a flag of llmsrv; {hint}see llmsrv --help")
    return list(_from_arguments([name if text is None else f"{name}={text}"], needless))


def _is_overridden(flag: Flag, used: set[Flag]) -> bool:
    if flag.adds:
        return flag in used
    # A model named by a flag replaces one named by a variable, whichever way each is named.
    rivals = {flag.field, "path", "hf_repo"} if flag.field in SOURCE_FIELDS else {flag.field}
    return any(other.field in rivals for other in used)


def _read(flag: Flag, name: str, text: str) -> Any:
    try:
        return flag.read(text)
    except ValueError as error:
        raise StartupError(f"{name}: {error}") from error


def _from_arguments(arguments: list[str], needless: list[str], caller: Caller = _SERVER) -> Iterator[Use]:
    """Reads the flags. argparse would take an unknown -mg for `-m g`, and refuse a key that starts with a dash."""
    words, flag_for_model = arguments[::-1], caller.flag_for_model
    while words:
        if flag_for_model and not words[-1].startswith("-"):
            words.append(flag_for_model(words[-1]))
            flag_for_model = None
        name, has_value, text = words.pop().partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        flag = _BY_NAME.get(name)
        if not has_value and (name in NEEDLESS_WITH_VALUE or (flag and flag.value_name)):
            if not words:
                raise StartupError(f"{name} needs a value; see llmsrv --help")
            text = words.pop()
        if flag and flag.value_name:
            yield flag, _read(flag, name, text)
        elif flag:
            yield flag, _read(flag, name, text if has_value else "on") != (name in flag.off_names.split())
        elif name in PRESETS and not has_value:
            words += reversed(PRESETS[name].split())
        elif name in NEEDLESS_SWITCHES | NEEDLESS_WITH_VALUE | NEEDLESS_WITH_MODE:
            needless.append(name)
            if name in NEEDLESS_WITH_MODE and not has_value and words and values.is_mode(words[-1]):
                words.pop()
        elif name in ("-mg", "--main-gpu") and (text if has_value else words.pop() if words else "") == "0":
            needless.append(name)
        else:
            raise _not_a_setting(name, caller)


def _not_a_setting(name: str, caller: Caller) -> Exception:
    if name in ("-h", "--help", "--usage"):
        return Answered(_help())
    if name == "--version":
        return Answered(f"llmsrv {__version__}")
    if name == "--completion-bash":
        return Answered(module_of(COMMANDS["completion"]).script("bash"))
    if name in REFUSED:
        return StartupError(f"{name} is not supported: {REFUSED[name]}")
    if not name.startswith("-"):
        commands = ", ".join(sorted(each for each in COMMANDS if " " not in each))
        return StartupError(
            f"{name!r} is no flag, value or command ({commands}); a model's path goes after -m, "
            "and a list has commas and no spaces"
        )
    close = difflib.get_close_matches(name, [*caller.flags, *_BY_NAME], 1, 0.8)
    hint = f"try {close[0]}, or " if close else ""
    return StartupError(f"{name!r} is not a flag of {caller.name}; {hint}see {caller.name} --help")


def _from_environment(environment: Mapping[str, str], used: set[Flag], needless: list[str]) -> Iterator[Use]:
    for name, text in sorted(environment.items()):
        flag = _BY_VARIABLE.get(name)
        if not text or (flag and _is_overridden(flag, used)):
            continue
        if flag and name in flag.variables:
            yield flag, _read(flag, name, text)
        elif flag:
            yield from [(flag, False)] if _read(flag, name, text) else []
        elif name in REFUSED and _as_truth(text) is not False:
            raise StartupError(f"{name} is not supported: {REFUSED[name]}")
        elif _is_known(name):
            needless.append(name)


def _is_known(variable: str) -> bool:
    spellings = variable, variable.replace("LLAMA_ARG_NO_", "LLAMA_ARG_")
    return variable in _BY_VARIABLE or any(name in NEEDLESS_VARIABLES or name in REFUSED for name in spellings)


def _as_truth(text: str) -> bool | None:
    with suppress(ValueError):
        return values.truth(text)
    return None


class _Formatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=40, width=120)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return f"{', '.join(action.option_strings)} {action.metavar or ''}".rstrip()


def _help() -> str:
    commands = [f"       llmsrv {f'{name} {each.arguments}':<18}{each.summary}" for name, each in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        usage="\n".join(["llmsrv [-m PATH | -hf OWNER/REPO[:QUANT]] [flags]", *commands]),
        description=f"Serve a language model over HTTP; with neither -m nor -hf, the tiny {DEFAULT_REPO}. "
        "Defaults are in round brackets, and environment variables in square ones. Each command has its own --help.",
        epilog="llama-server's other flags are accepted where they cannot change a reply, and are otherwise refused.",
        formatter_class=_Formatter,
        add_help=False,
    )
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            text = f"{flag.help} [{flag.variables[0]}]" if flag.env else flag.help
            group.add_argument(*flag.names.split(), *flag.off_names.split(), help=text).metavar = flag.value_name
    group = parser.add_argument_group("presets (each stands for these flags)")
    for name, text in PRESETS.items():
        group.add_argument(name, help=text)
    group = parser.add_argument_group("about")
    group.add_argument("-h", "--help", help="show this text")
    group.add_argument("--version", help="show the version")
    group.add_argument("--completion-bash", help="the same as `llmsrv completion bash`")
    return parser.format_help().rstrip()
