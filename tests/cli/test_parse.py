import math
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest

from llmsrv.backend import WeightMemory
from llmsrv.cli.flags import GROUPS
from llmsrv.cli.keys import ApiKey
from llmsrv.cli.other_flags import NEEDLESS_SWITCHES, NEEDLESS_WITH_MODE, NEEDLESS_WITH_VALUE, REFUSED
from llmsrv.cli.parse import Answered, parse_settings
from llmsrv.cli.pool_flags import POOL_FLAGS
from llmsrv.cli.presets import PRESETS
from llmsrv.cli.settings import LogSettings, RouterSettings, ServerSettings, Settings
from llmsrv.http.cors import Cors
from llmsrv.models.options import RopeFlags
from llmsrv.runtime.placement.cluster_settings import ClusterSettings
from llmsrv.runtime.placement.devices import Placement
from llmsrv.runtime.spec import ModelSpec
from llmsrv.sampling.settings import Sampling
from llmsrv.system.cpus import CpuWish
from llmsrv.system.errors import StartupError
from tests.cli.llama_server_names import SWITCHES, VARIABLES, WITH_VALUE

FLAGS = [flag for group in GROUPS.values() for flag in group]
WINDOWS = [("utf-8", "\r\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8-sig", "\n")]


def parse(line="", **environment):
    return parse_settings(line.split(), environment)


def test_spellings():
    assert parse("-c 256") == parse("--ctx-size=256") == parse("--ctx_size 256") == parse(LLAMA_ARG_CTX_SIZE="256")
    assert parse("--api-key -a_b=c").server.api_keys == parse("--api_key=-a_b=c").server.api_keys == (ApiKey("-a_b=c"),)
    assert parse(LLAMA_ARG_LOG_FILE="a") == parse(LLAMA_LOG_FILE="a") == parse("--log-file a")
    assert parse("--cors-origins http://A.test:80/,https://a.test:80").server.cors.origins == (
        "http://a.test",
        "https://a.test:80",
    )
    assert parse("-s -1 -n -1 -ngl auto --reasoning-budget -1") == Settings()


def test_switches():
    assert not parse("--no-webui").server.ui and not parse("--ui=off").server.ui and parse("--no-ui --ui").server.ui
    assert not parse(LLAMA_ARG_WEBUI="0").server.ui and not parse(LLAMA_ARG_NO_WEBUI="1").server.ui
    assert parse(LLAMA_ARG_ENDPOINT_METRICS="on").server.metrics and parse("--ui", LLAMA_ARG_WEBUI="false").server.ui


def test_flags_beat_variables():
    assert parse("--port 1", LLAMA_ARG_PORT="tcp://unread").server.port == 1
    assert parse("-m a", LLAMA_ARG_HF_REPO="b/c", LLAMA_ARG_HF_FILE="d") == Settings(model=ModelSpec(Path("a")))
    assert parse("-hf b/c", LLAMA_ARG_MODEL="a").model.path is None
    assert parse("--api-key a --api-key b,c", LLAMA_API_KEY="d").server.tenants.keys() == {"a", "b", "c"}


def test_a_whole_command_line_of_llama_server():
    settings = parse(
        "-m m.gguf -c 8192 -np 4 -cb -fa -ngl 99 --jinja -fa on --threads-http 8 --no-mmap --mlock --kv-unified "
        r"--temp 0.6 --samplers top_k;temperature -l 5-inf -l 6+1.5 --dry-sequence-breaker \n -a smol,other"
    )
    assert (
        settings.model.ctx_size,
        settings.model.parallel,
        settings.model.placement.gpu_layers,
        settings.model.alias,
    ) == (
        8192,
        4,
        99,
        ("smol", "other"),
    )
    assert settings.model.sampling == Sampling(
        temperature=0.6,
        samplers=("top_k", "temperature"),
        logit_bias=((5, -math.inf), (6, 1.5)),
        dry_sequence_breakers=("\n",),
    )
    assert settings.needless == ("-cb", "-fa", "--jinja", "--threads-http", "--kv-unified")
    assert (settings.model.placement.weights.maps, settings.model.placement.weights.locks) == (False, True)


def test_load_modes_stand_for_mmap_and_mlock():
    modes = (parse(f"-lm {mode}").model.placement.weights for mode in ("auto", "none", "mmap", "mlock", "mmap+mlock"))
    found = [(each.maps, each.locks) for each in modes]
    assert found == [(None, False), (False, False), (True, False), (False, True), (True, True)]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--control-vector a.gguf", "--control-vector is not supported: leave"),
        ("--lora-scaled a.gguf", "has no scale"),
        ("--lora-scaled a.gguf:1e9", "from -100 to 100"),
        ("-mg 1", "-mg is not supported"),
        ("--ctx-sise 5", "try --ctx-size"),
        ("model.gguf", "goes after -m"),
        ("-c", "needs a value"),
        ("-c many", "-c: 'many' is not a whole number"),
        ("--temp nan", "--temp"),
        ("-ctk q4_k", "use one of f32, f16, q8_0, bf16, q4_0"),
        ("--reasoning-budget -2", "--reasoning-budget"),
        ("--cors-origins example.com", "not an origin"),
        ("--cors-headers a:b", "not a name in HTTP"),
        ("--host ,", "the list is empty"),
        ("--kv-unified-per-slot 3", "at least 16"),
        ("--override-kv a=1", "write KEY=TYPE:VALUE"),
        ("--override-kv a=int:1,", "write KEY=TYPE:VALUE"),
        ("--override-kv a=int:1.5", "not a whole number"),
        ("--override-kv a=float:nan", "not a number"),
        ('--override-kv "a=str:b', "stray quote"),
        (r"-r \xff", "--reverse-prompt: "),
        ("--api-prefix /<x>", "not a plain path"),
        ("--ssl-key-file k", "both"),
        ("--chat-template-kwargs []", "not a JSON object"),
        ("--api-key ,", "blank"),
        ("--grammar-file /dev/null", "is empty"),
        ("--api-key-file /no/such", "cannot read"),
    ],
)
def test_refusals(line, said):
    with pytest.raises(StartupError, match=re.escape(said)):
        parse(line)


@pytest.mark.parametrize(
    ("name", "twin", "value", "other"),
    [
        ("--prio-batch", "--prio", "2", "1"),
        ("--poll-batch", "--poll", "0", "1"),
        ("--cpu-strict-batch", "--cpu-strict", "1", "0"),
        ("-Cb", "--cpu-mask", "3", "1"),
        ("--cpu-range-draft", "--cpu-range", "0-1", "0-2"),
    ],
)
def test_a_flag_for_the_threads_of_prompts_or_drafts_must_agree_with_its_twin(name, twin, value, other):
    assert parse(f"{name} {value} {twin} {value}") == parse(f"{twin} {value}")
    for line in (f"{name} {value}", f"{twin} {value} {name} {other}"):
        with pytest.raises(StartupError, match=f"{name} differs from {twin}, .* give that value to {twin},"):
            parse(line)


def test_such_flags_may_spell_out_the_defaults():
    assert parse("--prio-batch 0 --cpu-strict-batch 0 --poll-batch 1 --poll-draft 50") == Settings()


def test_no_flag_of_llama_server_is_unknown():
    for line in (*SWITCHES, *(f"{name} 1" for name in WITH_VALUE)):
        try:
            parse(line)
        except StartupError as error:
            assert not re.search("is not a flag|is no flag|needs a value", str(error)), line
        except Answered as answer:
            assert "llmsrv" in str(answer)


def test_no_variable_of_llama_server_is_unknown():
    for name in VARIABLES:
        with suppress(StartupError):  # which only a variable that is known can cause
            assert not parse(**{name: "1"}).unknown, name


def test_escapes_are_read_unless_they_are_turned_off():
    line = r"-r a\n\"\xc3\xa9\q --dry-sequence-breaker \t"
    escaped, plain = parse(line).model, parse(f"{line} --no-escape").model
    assert (escaped.stop, escaped.sampling.dry_sequence_breakers) == (('a\n"é\\q',), ("\t",))
    assert parse(r"--reasoning-budget-message \nSo").model.reasoning_budget_message == "\nSo"
    assert (plain.stop, plain.sampling.dry_sequence_breakers) == ((r"a\n\"\xc3\xa9\q",), (r"\t",))


def test_overrides_have_types_and_add_up():
    found = parse('--override-kv a=int:-2,b=float:1e3,"c=str:x,y=z:" --override-kv d=bool:false').model.overrides
    assert [(key, repr(value)) for key, value in found] == [
        ("a", "-2"),
        ("b", "1000.0"),
        ("c", "'x,y=z:'"),
        ("d", "False"),
    ]


def test_a_preset_stands_for_flags_that_later_ones_beat():
    settings = parse("--gpt-oss-20b-default --port 1")
    assert (settings.server.port, settings.model.sampling.top_k) == (1, 0)
    assert all(parse(name).model.hf_repo.startswith("ggml-org/") for name in PRESETS)


def test_an_unsupported_variable_is_refused_unless_it_is_off():
    with pytest.raises(StartupError, match="LLAMA_ARG_VIDEO_FPS"):
        parse(LLAMA_ARG_VIDEO_FPS="4")
    with pytest.raises(StartupError, match="AIP_MODE"):
        parse(AIP_MODE="PREDICTION")
    unread = parse("-mg 0", LLAMA_ARG_AGENT="false", LLAMA_ARG_VIDEO_FPS="", LLAMA_ARG_NEW="1", LLAMA_ARG_NO_PERF="1")
    assert unread == Settings(needless=("-mg", "LLAMA_ARG_AGENT", "LLAMA_ARG_NO_PERF"), unknown=("LLAMA_ARG_NEW",))


@pytest.mark.parametrize(("encoding", "line_end"), WINDOWS)
def test_files_saved_on_windows(tmp_path, encoding, line_end):
    (file := tmp_path / "file").write_bytes("# keys\n k-1 \n\nclé\n".replace("\n", line_end).encode(encoding))
    settings = parse(f"--api-key-file {file} --chat-template-file {file}")
    assert (tuple(settings.server.tenants), settings.model.chat_template) == (("k-1", "clé"), "# keys\n k-1 \n\nclé\n")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "no key"),
        (b"# none\n", "no key"),
        (b"a\nb c", "line 2"),
        ("a\u200b".encode(), "line 1"),
        (b"cl\xe9", "UTF-8"),
    ],
)
def test_a_key_file_that_would_surprise_is_refused(tmp_path, content, said):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartupError, match=said):
        parse(f"--api-key-file {tmp_path / 'keys'}")


def test_the_tables_agree():
    parts = Settings, ServerSettings, RouterSettings, LogSettings, ModelSpec, Sampling, RopeFlags, Placement
    known = [field.name for part in parts for field in fields(part)]
    known += [f"cluster.{field.name}" for field in fields(ClusterSettings)]
    known += ["escape", *(f"cors.{field.name}" for field in fields(Cors))]
    known += [f"weights.{each.name}" for each in fields(WeightMemory)]
    known += [f"cpus.{each.name}" for each in fields(CpuWish)]
    assert {flag.field for flag in FLAGS} <= set(known) and len(known) == len(set(known))
    own = [name for flag in FLAGS for name in f"{flag.names} {flag.off_names}".split()]
    names = [*own, *NEEDLESS_SWITCHES, *NEEDLESS_WITH_VALUE, *NEEDLESS_WITH_MODE, *REFUSED, *POOL_FLAGS, *PRESETS]
    assert len(names) == len(set(names))


def test_the_manual_holds_the_help():
    with pytest.raises(Answered) as answer:
        parse("--help")
    manual = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    assert str(answer.value) in manual
    listed = re.findall(r"`(-[\w-]+)`", manual.partition("| The message says |")[2].partition("\n\n")[0])
    assert set(listed) == {name for name in REFUSED if name.startswith("-")}
    listed = re.findall(r"(?<!\n\| )`(-[\w-]+)`", manual.partition("must agree with it |")[2].partition("\n\n")[0])
    assert set(listed) == set(POOL_FLAGS)
    accepted = manual.partition("## Other flags")[2].partition("```text")[2].partition("```")[0]
    assert set(accepted.split()) == NEEDLESS_SWITCHES | NEEDLESS_WITH_VALUE | NEEDLESS_WITH_MODE
