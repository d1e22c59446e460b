"""llama-server's flags, parsed into frozen Settings."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, TypeVar

from llmsrv import __version__
from llmsrv.errors import StartupError

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Settings:
    model: Path | None
    hf_repo: str | None
    hf_file: str | None
    alias: str
    chat_template_file: Path | None
    host: str
    port: int
    backend: str | None
    list_devices: bool
    threads: int
    ctx_size: int
    parallel: int
    queue_limit: int
    batch_size: int
    ubatch_size: int
    cache_type_k: Literal["f32", "f16", "q8_0"]
    cache_type_v: Literal["f32", "f16", "q8_0"]
    cache_prompt: bool
    defrag_thold: float
    slot_save_path: Path | None
    cache_disk_path: Path | None
    cache_disk_size: int
    metrics: bool
    context_shift: bool
    keep: int
    predict: int
    seed: int
    temp: float
    top_k: int
    top_p: float
    min_p: float


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}; see llmsrv --help")


def _between(kind: type[Number], least: float, most: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        limits = f"from {least} up" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {limits}")

    return parse


def _add_model_flags(parser: _Parser) -> None:
    group = parser.add_argument_group("model", f"With none of -m and -hf, the small {DEFAULT_REPO} is served.")
    source = group.add_mutually_exclusive_group()
    source.add_argument("-m", "--model", type=Path, metavar="PATH", help="a GGUF file or a safetensors folder")
    source.add_argument(
        "-hf", "-hfr", "--hf-repo", metavar="OWNER/REPO[:QUANT]", help="download from Hugging Face, or use the cache"
    )
    group.add_argument("-hff", "--hf-file", metavar="FILE", help="this file of the repository")
    group.add_argument("-a", "--alias", default="", metavar="NAME,...", help="the model's name in replies")
    group.add_argument("--chat-template-file", type=Path, metavar="FILE", help="a Jinja template in place of its own")


def _add_machine_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("network").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=_between(int, 0, 65535), default=8080, help="0 is any free one (%(default)s)")
    add = parser.add_argument_group("hardware").add_argument
    add("--backend", metavar="NAME", help="what computes the model (the fastest installed)")
    add("--list-devices", action="store_true", help="show the backends and their devices, then exit")
    add("-t", "--threads", type=_between(int, -1, 1024), default=-1, metavar="N", help="(the usable physical cores)")


def _add_capacity_flags(parser: _Parser) -> None:
    group = parser.add_argument_group("capacity")

    def count(*names: str, least: int, default: int, help: str, most: int = 2**30) -> None:
        group.add_argument(*names, type=_between(int, least, most), default=default, metavar="N", help=help)

    count("-c", "--ctx-size", least=0, default=0, help="tokens in the KV pool, which all slots share (fits memory)")
    count("-np", "--parallel", least=-1, most=4096, default=-1, help="slots: requests that run at once (64)")
    count("--queue-limit", least=0, default=1024, help="requests that may wait for a slot (%(default)s)")
    count("-b", "--batch-size", least=1, default=2048, help="a step has at most this many tokens (%(default)s)")
    count("-ub", "--ubatch-size", least=1, default=512, help="and at most this many (%(default)s)")
    for name in ("-cb", "--cont-batching"), ("-kvu", "--kv-unified"):
        group.add_argument(*name, action="store_true", default=argparse.SUPPRESS, dest="_always", help="always on")


def _add_cache_flags(parser: _Parser) -> None:
    add, switch = parser.add_argument_group("KV cache").add_argument, argparse.BooleanOptionalAction
    for letter, what in ("k", "keys"), ("v", "values"):
        names = f"-ct{letter}", f"--cache-type-{letter}"
        add(*names, choices=("f16", "q8_0", "f32"), default="f16", help=f"how {what} are stored (%(default)s)")
    add("--slot-save-path", type=Path, metavar="DIR", help="allow slots to be saved here, restored and erased (off)")
    add(
        "--cache-disk-path",
        type=Path,
        metavar="DIR",
        help="keep long prompts here, across evictions and restarts (off)",
    )
    add("--cache-disk-size", type=_between(int, 1), default=8192, metavar="MIB", help="its cap (%(default)s)")
    add("--metrics", action="store_true", help="serve /metrics")
    add("--cache-prompt", action=switch, default=True, help="reuse what earlier requests computed (on)")
    add("--context-shift", action=switch, default=False, help="drop old tokens to generate past the window (off)")
    add(
        "--keep", type=_between(int, -1), default=0, metavar="N", help="tokens that a shift keeps; -1 is the prompt (0)"
    )
    add(
        "-dt",
        "--defrag-thold",
        type=_between(float, -1, 1),
        default=0.1,
        metavar="SHARE",
        help="defragment past this share of holes; -1 is never (%(default)s)",
    )


def _add_sampling_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("sampling", "Defaults for requests that do not say.").add_argument
    add(
        "-n",
        "--predict",
        "--n-predict",
        type=_between(int, -2, 2**31),
        default=-1,
        metavar="N",
        help="a cap on replies",
    )
    add("-s", "--seed", type=_between(int, -1, 2**63 - 1), default=-1, metavar="N", help="-1 is random (%(default)s)")
    add("--temp", "--temperature", type=_between(float, 0), default=0.8, metavar="T", help="0 is greedy (%(default)s)")
    add("--top-k", type=_between(int, -1, 2**31), default=40, metavar="N", help="0 is off (%(default)s)")
    add("--top-p", type=_between(float, 0, 1), default=0.95, metavar="P", help="1 is off (%(default)s)")
    add("--min-p", type=_between(float, 0, 1), default=0.05, metavar="P", help="0 is off (%(default)s)")


def parse_settings(arguments: list[str]) -> Settings:
    parser = _Parser(
        prog="llmsrv",
        usage="llmsrv [-m PATH | -hf OWNER/REPO[:QUANT]] [options]",
        description="Serve a language model over HTTP. Defaults are in brackets.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"llmsrv {__version__}")
    for add_flags in (_add_model_flags, _add_machine_flags, _add_capacity_flags, _add_cache_flags, _add_sampling_flags):
        add_flags(parser)
    _refuse_unknown(parser, arguments)
    values = vars(parser.parse_args(arguments))
    values.pop("_always", None)
    if values["hf_file"] and not values["hf_repo"]:
        parser.error("--hf-file needs --hf-repo")
    return Settings(**values)


def _refuse_unknown(parser: _Parser, arguments: list[str]) -> None:
    """argparse would read an unknown -mg as `-m g`, and -ts as `-t s`."""
    for word in arguments:
        name = word.partition("=")[0]
        if name.startswith("-") and name.lstrip("-")[:1].isalpha() and name not in parser._option_string_actions:
            parser.error(f"{name} is not a flag of llmsrv")
