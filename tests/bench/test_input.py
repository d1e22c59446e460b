"""Flags and data files."""

import json
import re
from pathlib import Path

import pytest

from llmsrv.bench.data import Sample, read_samples
from llmsrv.cli.commands.bench_flags import parse_plan
from llmsrv.system.errors import StartupError

GOOD = '{"prompt": "Hi"}'
RECORDS = [
    {"prompt": "Grüße\u2028你好", "max_tokens": 9.0, "id": 1},
    {
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": [{"type": "text", "text": "Why?"}]},
            {"role": "assistant", "content": "Because"},
        ]
    },
    {
        "conversations": [
            {"from": "gpt", "value": "..."},
            {"from": "human", "value": "A"},
            {"from": "gpt", "value": "B"},
        ]
    },
    {"conversations": []},
]
SAMPLES = [
    Sample([("user", "Grüße\u2028你好")], 9),
    Sample([("system", "Be brief"), ("user", "Why?")]),
    Sample([("user", "A")]),
]
LINES = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


@pytest.mark.parametrize("text", [LINES, json.dumps(RECORDS, indent=1)], ids=["lines", "array"])
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_every_shape_is_read(tmp_path, text, encoding, line_end):
    (file := tmp_path / "data").write_text(text, encoding, newline=line_end)
    assert read_samples(file) == (SAMPLES, 1)


BAD_FILES = {
    "cut line": (f'{GOOD}\n\n{{"prompt": "a"\n{GOOD}', "line 3: the JSON ends early"),
    "two bad lines": (f"nonsense\n{GOOD}\n{{}}", "line 1: JSON is malformed.*\n.*line 3: there is no"),
    "wrong type": (f'{GOOD}\n{{"prompt": 5}}', r"line 2: Expected `str.*\$.prompt"),
    "empty prompt": ('{"prompt": " "}', 'line 1: "prompt" is empty'),
    "no user": ('{"messages": []}', "line 1: .* role is"),
    "bad length": ('{"prompt": "a", "max_tokens": 0}', "line 1: .*max_tokens"),
    "not UTF-8": (f'{GOOD}\n{{"prompt": "caf\xe9"}}', "line 2 is not UTF-8; save the file as UTF-8"),
    "element": (f'[\n{GOOD},\n{{\n"prompt": "{{"\n}},\n{{"conversations": [{{}}]}}]', "line 6: .*`from`"),
    "odd speaker": ('{"conversations": [{"from": "humna", "value": "a"}]}', "line 1: .*'humna' is not known"),
    "no comma": (f"[\n{GOOD}\n{GOOD}\n]", "line 3: JSON is malformed"),
    "cut array": (f"[\n{GOOD},\n", "line 2: the JSON ends early"),
    "deep line": ('{"x":' + "[" * 1_000_000, "line 1: .*nested too deeply"),
    "deep array": ("[" * 1_000_000, "nested too deeply"),
    "long line": ("x" * (17 << 20), "line 1: .*over 16 MiB"),
    "many": ("x\n" * 1000, "line 5: .*\nThe lines after that were not checked"),
    "empty": ("\n", "has no prompts"),
}


@pytest.mark.parametrize(("text", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_reported_by_line(tmp_path, text, message):
    (file := tmp_path / "data").write_text(text, "latin-1")
    with pytest.raises(StartupError, match=message):
        read_samples(file)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (file := tmp_path / "data").open("wb") as sparse:
        sparse.truncate(2 << 30)
    with pytest.raises(StartupError, match=r"over 1\.0 GiB"):
        read_samples(file)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--concurrency", "1,0"], "--concurrency: '0' is not a whole number from 1 to 4096"),
        (["--concurrency", ","], "give 1 to 64 numbers"),
        (["--rate", "nan"], "not a number"),
        (["--rate", "1", "--concurrency", "2"], "do not go together"),
        (["--concurrency", "8", "--requests", "4"], "cannot keep 8 streams busy"),
        (["--max-tokens", "9-3"], "a range such as"),
        (["--extra-body", '{"stream": false}'], "leave out"),
        (["--extra-body", '{"a":' + "[" * 40 + "]" * 40 + "}"], "nested over 32"),
        (["--chart", "chart.png"], "ends in .svg"),
        (["--json", "no/such/folder.json"], "folder that exists"),
        (["--json", "x" * 260 + "/a"], "cannot write"),
        (["--json", "same", "--data", "./same"], "the same file"),
        (["--api-key", "a\nb"], "line break"),
        (["ftp://127.0.0.1"], "not a server's address"),
        (["8080", "127.0.0.1:8080"], "two servers"),
        (["--server", "a", "sh"], "has no {port}"),
        (["--server", "a", "sh '{port}"], "check its quotes"),
        (["--server", "a", "no-such-program {port}"], "whole path"),
        (["--server", "a", "A=1 sh {port}"], "put env before"),
        (["--nonsense"], "see llmsrv bench --help"),
    ],
)
def test_a_bad_flag_names_its_mend(flags, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        parse_plan(flags)


@pytest.mark.parametrize(
    ("address", "base"),
    [
        ("9000", "http://127.0.0.1:9000/v1"),
        ("localhost", "http://localhost:8080/v1"),
        ("http://[::1]:81/llm/v1/", "http://[::1]:81/llm/v1"),
        ("http://localhost/v4/chat/completions", "http://localhost/v4"),
        ("run/llm.sock", "unix:run/llm.sock/v1"),
        ("unix:/a.sock/b.sock/llm.socks/v1/", "unix:/a.sock/b.sock/llm.socks/v1"),
    ],
)
def test_an_address_may_be_written_in_several_ways(address, base):
    assert parse_plan([address]).targets[0].endpoint.url == base


def test_the_manual_has_every_flag(capsys):
    with pytest.raises(SystemExit):
        parse_plan(["--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    manual = (Path(__file__).parents[2] / "docs/bench.md").read_text()
    assert flags and flags == set(re.findall(r"^\| `(--[a-z-]+)", manual, re.MULTILINE))
