"""benchmarks.race, and the names that benchmarks.make_models takes."""

import re
import shlex

import pytest

from benchmarks import make_models, race
from llmsrv.system.errors import StartupError
from tests.server.running import COMMAND
from tests.tiny import TOKENS, write_gguf


def test_the_ratio_is_the_median_of_each_rounds_own():
    line = race.row(["smol", "decode", "peer"], [(10, 10), (20, 5), (30, 20)])
    assert line == "| smol | decode | peer | 20.0 | 10.0 | **1.50** (1.00 to 4.00) |"
    assert {each.count("|") for each in race.HEADING.splitlines()} == {line.count("|")}


def test_the_servers_take_turns_on_equal_prompts_that_are_new_in_each_round(monkeypatch, capsys):
    turns = []

    def turn(command, model, name, seed):
        turns.append((command[0], name, seed))
        return {"a": 30, "bin/b": 20}[command[0]]

    monkeypatch.setattr(race, "turn", turn)
    race.main(["m.gguf", "--ours", "a -md d.gguf", "--peer", "bin/b", "--only", "crowd,decode", "--rounds", "2"])
    rounds = ("decode", 100), ("decode", 200), ("crowd", 300), ("crowd", 400)
    assert turns == [(program, *each) for each in rounds for program in ("a", "bin/b")]
    assert capsys.readouterr().out.splitlines()[-1] == "| m | crowd | b | 30.0 | 20.0 | **1.50** (1.50 to 1.50) |"


@pytest.mark.parametrize(("flags", "said"), [(["--only", "decod"], "'decod'"), (["--rounds", "0"], "1 or more")])
def test_a_mistyped_flag_is_refused(capsys, flags, said):
    with pytest.raises(SystemExit):
        race.main(["m.gguf", "--ours", "a", "--peer", "b", *flags])
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_two_real_servers_race(tmp_path, capsys):
    model = write_gguf(tmp_path / "tiny.gguf", context=2048, padding_rows=20000 - len(TOKENS))
    command = shlex.join(COMMAND)
    race.main([str(model), "--ours", command, "--peer", command, "--only", "agents", "--rounds", "1"])
    line = capsys.readouterr().out.splitlines()[-1]
    ours, peer, ratio = map(float, re.search(r"\| ([\d.]+) \| ([\d.]+) \| \*\*([\d.]+)", line).groups())
    assert line.startswith("| tiny | agents |") and ratio == pytest.approx(ours / peer, abs=0.011)


@pytest.mark.parametrize(("name", "said"), [("smol", "smol-Q8_0"), ("b2-F16", "smol-Q8_0"), ("b1-Q4_0", "--quantize")])
def test_a_model_that_cannot_be_made_is_refused_before_any_work(tmp_path, name, said):
    with pytest.raises(StartupError, match=said):
        make_models.make(name, tmp_path, None)
    assert not list(tmp_path.iterdir())
