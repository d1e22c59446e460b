import gc
import weakref

import pytest

from llmsrv.chat import template
from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation
from llmsrv.system.errors import RequestError, StartupError
from tests.chat.cases import USER, compiled

GROWING = "{% set n = namespace(s=START) %}{% for i in range(99) %}{% set n.s = STEP %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1] }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ cycler.__init__.__globals__.os }}",
        "{{ ('{0.__globals__[json]}' | attr('format'))(raise_exception) }}",
        "{{ (messages | map(attribute='__class__') | first).mro() }}",
        "{{ messages[0].update(role='x') }}",
        "{{ namespace().__class__.mro() }}",
    ],
)
def test_python_is_out_of_reach(source):
    with pytest.raises(RequestError, match="unsafe"):
        compiled(source).render([USER])


def assert_fails_alone(source, cause):
    """The template does its harm only for one text, and serves another afterwards."""
    shared = compiled("{% if messages[0].content == 'bad' %}" + source + "{% endif %}fine")
    with pytest.raises(RequestError, match=cause):
        shared.render([{"role": "user", "content": "bad"}])
    assert shared.render([USER]) == "fine"


@pytest.mark.parametrize(
    "source",
    [
        GROWING.replace("START", "'a'").replace("STEP", "n.s ~ n.s"),
        "{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
    ],
)
def test_memory_is_bounded(source, monkeypatch):
    monkeypatch.setattr(template, "MOST_BYTES", 64 << 20)
    assert_fails_alone(source, "more than 64 MiB of memory")


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",  # one step, in native code
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(template, "MOST_SECONDS", 0.2)
    assert_fails_alone(source, "ran for more than 0.2 s")


@pytest.mark.parametrize(
    "source, cause", [("{{ 'a' * (2**26 + 1) }}", "67,108,864 characters"), ("{{ '<a>' * (2**21 + 1) }}", "markers")]
)
def test_the_prompt_is_bounded(source, cause):
    assert_fails_alone(source, cause)


def test_source_is_bounded():
    with pytest.raises(StartupError, match="longer than"):
        compiled("a" * (template.MOST_SOURCE + 1))


@pytest.mark.parametrize(
    "expression, expected",
    [
        ("['<a>', 1] | pprint", "['<a>', 1]"),
        ("'<b>a</b>' | striptags", "a"),
        ("'a b' | wordwrap(1)", "a\nb"),
        ("'www.example.com' | urlize | striptags", "www.example.com"),
        ("'é'.encode() | length", "2"),
        ("(1).to_bytes(2, 'big') | list", "[0, 1]"),
        ("'ab'.translate({97: 'c'})", "cb"),
        ("{}.fromkeys('a', 1)", "{'a': 1}"),
    ],
)
def test_the_stock_filters_and_methods_work(expression, expected):
    assert compiled("{{ " + expression + " }}").render([USER]) == expected


def test_a_long_prompt_comes_back_whole():
    text = "é<a>😀" * 20_000
    marked = compiled("<a>{{ messages[0].content }}<b>").render_marked([{"role": "user", "content": text}])
    assert marked == f"\ud800<a>\ud801{text}\ud800<b>\ud801"


def test_nothing_keeps_a_dropped_template():
    dropped = template.ChatTemplate("{{ messages[0].content }}", bos_token="", eos_token="")
    assert Chat(dropped, {}).prepare(Conversation([USER])).prompt == USER["content"]
    reference = weakref.ref(dropped)
    del dropped
    gc.collect()
    assert reference() is None
