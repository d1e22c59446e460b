import tracemalloc

import pytest

from llmsrv.chat import sandbox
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
        "{{ (1).to_bytes(10**10, 'big') }}",
    ],
)
def test_python_is_out_of_reach(source):
    with pytest.raises(RequestError, match="unsafe"):
        compiled(source).render([USER])


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**8 }}",
        "{{ [1] * 10**7 }}",
        "{{ 9 ** 99999 }}",
        "{{ 'a' | center(10**8) }}",
        "{{ 'a'.ljust(10**8) }}",
        "{{ '%99999999d' % 1 }}",
        "{{ '{:>99999999}'.format(1) }}",
        "{{ ('a' * 9000).replace('a', 'b' * 9000) }}",
        "{{ range(9000) | join('a' * 9000) }}",
        "{% for i in range(9000) %}{{ 'a' * 9000 }}{% endfor %}",
        "{% set s %}{% for i in range(9000) %}{{ 'a' * 9000 }}{% endfor %}{% endset %}",
        GROWING.replace("START", "'a'").replace("STEP", "n.s ~ n.s"),
        GROWING.replace("START", "[1]").replace("STEP", "n.s + n.s"),
        GROWING.replace("START", "[1]").replace("STEP", "[n.s, n.s]"),
        GROWING.replace("START", "1").replace("STEP", "{'a': n.s, 'b': n.s}"),
        GROWING.replace("START", "1").replace("STEP", "dict(a=n.s, b=n.s)"),
        GROWING.replace("START", "1").replace("STEP", "(n.s, n.s)"),
        "{% macro m(n) %}{{ m(n - 1, varargs, varargs) if n else varargs }}{% endmacro %}{{ m(60) }}",
        "{{ ['a' * 9000] * 9000 }}",
        "{% set a = ['a' * 9000] %}{% set s %}{% for i in range(9000) %}{{ a }}{% endfor %}{% endset %}",
        "{{ range(9000) | map('center', 999) | join }}",
        "{{ ('b' * 9000).join(range(9000) | map('string')) }}",
        "{{ ('{0}' * 90).format('a' * 9000) }}",
        "{{ ('a' * 9000) | replace(new='b' * 9000, old='a') }}",
        "{{ ('\\n' * 9000) | indent('a' * 9000, blank=true) }}",
        "{{ range(900) | list | tojson(indent='a' * 9000) }}",
        "{{ ([[1]] * 2000) | sum(start=[]) }}",
        GROWING.replace("START", "3").replace("STEP", "n.s * n.s"),
    ],
)
def test_size_is_bounded(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_LENGTH", 100_000)
    monkeypatch.setattr(sandbox, "MOST_BUILT", 1_000_000)
    template = compiled(source)
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="too large"):
            template.render([USER])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000  # refused before it was built


def test_namespaces_do_not_print_each_other():
    source = GROWING.replace("START", "1").replace("STEP", "namespace(a=n.s, b=n.s)") + "{{ n.s }}"
    assert compiled(source).render([USER]) == "<Namespace>"


def test_source_is_bounded():
    with pytest.raises(StartupError, match="longer than"):
        compiled("a" * (sandbox.MOST_SOURCE + 1))


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if not r %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(50) }}",
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.02)
    with pytest.raises(RequestError, match="ran for more than"):
        compiled(source).render([USER])
