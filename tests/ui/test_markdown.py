"""What the server makes of a model's text."""

import asyncio
from html.parser import HTMLParser

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llmsrv.http.ui import rendering
from llmsrv.http.ui.markdown import render
from llmsrv.http.ui.rendering import MOST_CHARACTERS, GrowingText, Renderer, plain


def html(text):
    settled, rest, _ = render(text)
    return settled + rest


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("| a | b |\n|--:|---|\n| 1 | 2 |", '<td class="right">1</td>'),
        ("```Python\ndef f(): pass\n```", '<span class="hl-keyword">def</span>'),
        ("```no-such-language\na < b", "<code>a &lt; b</code>"),
        ("- [x] done", '<li class="task">☑ done'),
        ("see https://example.com/a", 'href="https://example.com/a"'),
        ("$x^2$", "<msup><mi>x</mi><mn>2</mn></msup>"),
        (r"\(\alpha < 1\)", "<mi>\N{GREEK SMALL LETTER ALPHA}</mi><mo>&lt;</mo>"),
        ("so:\n\\[\na\n- b\n=\nc\n\\]\nafter", '<math display="block">'),
        (r"$$\begin{aligned}a&=1\\b&=2\end{aligned}$$", "<mtable"),
        (r"$$\begin{bmatrix}a\end{bmatrix}^T$$", "</mtable><mo>]</mo></mrow><mi>T</mi></msup>"),
        (r"$$x\begin{pmatrix*}[r]a\end{pmatrix*}$$", "<mi>x</mi><mrow><mo>(</mo><mtable>"),
        (r"$\binom{n}{k}_i^2$", ")</mo></mrow><mi>i</mi><mn>2</mn></msubsup>"),
        (r"$\binom42$", "<mn>4</mn></mrow><mn>2</mn></mfrac>"),
        (r"$$a=1 \nonumber \\ b=2$$", "<mn>1</mn></mtd></mtr><mtr><mtd><mi>b</mi>"),
        (r"$$\begin{gather}a\\b\end{gather}$$", "<mi>a</mi></mtd></mtr><mtr><mtd><mi>b</mi>"),
        (r"$$\begin{dcases}a&b\end{dcases}$$", "<mi>a</mi></mtd>"),
        (r"$A \backslash B$", "\N{SET MINUS}"),
        (r"$\arg\max_x f$", "<mo>arg</mo>"),
        (r"$$a=1\\arg=2$$", "</mtr><mtr><mtd><mi>a</mi><mi>r</mi><mi>g</mi>"),
        (r"$$a=1\\\arg z=2$$", "</mtr><mtr><mtd><mo>arg</mo>"),
        (r"$\frac{1}{2}^^$", r"<code>$\frac{1}{2}^^$</code>"),
        (r"$\newcommand{\a}{\a\a}\a$", "<code>"),
        ("| a | b |\n|-|-|\n| `x || y` | 2 |", "<td><code>x || y</code></td>\n<td>2</td>"),
        ("| $P(A|B)$ | b |\n|-|-|\n| 1 | 2 |", "</math></th>\n<th>b</th>"),
        ("> | a | b |\n> |-|-|\n> | 1 | 2 | 3 |", "<td>2 | 3</td>"),
        ("|a|b|\n|-|-|\n|5$|6$|", "<td>5$</td>\n<td>6$</td>"),
        ("|a|b|\n|-|-|\n|`x \\| y`|$\\|x\\|$|", '<code>x | y</code></td>\n<td><math display="inline"><mrow><mo fence'),
        ("|a|\n|-|\n|1<br/>2 `<br>` \\<br>|", "<td>1<br>2 <code>&lt;br&gt;</code> &lt;br&gt;</td>"),
        ("```\n|a|\n|-|\n|`x|y`|z|", "|`x|y`|z|"),
        (r"$ \alpha$", "<math"),
        ("$ x $", "<mi>x</mi>"),
        ("$ E = mc^2 $, the $n$th", "</math>th"),
        (r"$n \log_2 n$", '<msub><mo lspace="0.1667em" rspace="0.1667em">log</mo>'),
        (r"$\sin(x)$", '<mo lspace="0em" rspace="0em">sin</mo>'),
        (r"$\text{5\% \{a\}}$", "<mtext>5%\xa0{a}</mtext>"),
        ("$50% x$", "<mi>x</mi>"),
        ("\\[\na\n\n- b\n\\]", "<mi>b</mi></mrow></math>"),
        ("$$\n\n# Title\n\n$$\nb\n$$", "<h1>Title</h1>"),
    ],
)
def test_renders(text, expected):
    assert expected in html(text)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "from $5 to $6",
            "$5-$6",
            "5 $ - 6 $",
            "$ 5 - $ 10",
            "a $ sign and a $ sign",
            "edit main.py",
            "[1]: a source",
        ),
        *("$HOME and $PATH", "$HOME/bin:$PATH", "$dir/$file", "${a}${b}", "$USER$HOST", "$(pwd)/$name"),
    ],
)
def test_plain_text_is_left_alone(text):
    assert html(text) == f"<p>{text}</p>\n"


@pytest.mark.parametrize(
    "text",
    [
        "<script>f()</script><img src=x onerror=f()>",
        "[a](javascript:f()) [b](JaVa&#83;cript:f()) <javascript:f()> [c](data:text/html,x) [d](/slots) [e](//host)",
        '![a" onload="f()](https://example.com/a.png) [b](https://example.com/"onclick="f())',
        '```"><script>f()</script>\n</code><script>f()</script>\n```',
        r"$\text{<script>f()</script>}$ $\text{&#x3C;img src=x&#x3E;}$",
        r'$\href{javascript:f()}{a}$ $\style{position:fixed}{a}$ $\class{toast}{a}$ $\hspace{1" onclick="f()}$',
    ],
)
def test_markup_stays_text(text):
    parsed = Parsed(html(text))
    assert parsed.text.strip()
    assert not parsed.tags & {"script", "img"}
    assert not [name for name, _ in parsed.attributes if name.startswith("on") or name in ("style", "src")]
    assert all(value.startswith("https://") for name, value in parsed.attributes if name == "href")


@pytest.mark.parametrize("language", ["python", "console", "make", "json", "text"])
@pytest.mark.parametrize("code", ["\n\tx = '<a>'  \n\n", "$ ls", "\ufeffa\n"])
def test_code_is_copied_as_written(language, code):
    assert Parsed(html(f"```{language}\n{code}").partition("<pre")[2].partition(">")[2].rstrip("\n")).text == code


PIECES = ["a", "b c", "\n", "\n", "\n\n", "\r\n", "- ", "1", ". ", "#", " ", "    ", "```", "> ", "|a|b|", "|-|-|"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*PIECES, "---", "=", "$$", "\\[", "\\]", "*"]), max_size=24))
@example(["1. a\n\n", "2", ". b\n"])
@example(["a\n", "|a|b|\n", "|-|-|", "x\n"])
@example(["$$\n", "a\n", "- b\n", "- c\n", "- d\n", "$$"])
@example(["\\[\n", "a\n\n", "- b\n\n", "c\n\n", "\\]"])
def test_finished_blocks_never_change(pieces):
    shown, rest, unsettled = "", "", ""
    for piece in pieces:
        unsettled += piece
        settled, rest, offset = render(unsettled)
        shown, unsettled = shown + settled, unsettled[offset:]
    assert shown + rest == html("".join(pieces))


def test_only_the_open_block_is_rendered_again():
    text = "# Title\n\nfirst\n\n- a\n- b"
    settled, _, offset = render(text)
    assert (settled, text[offset:]) == ("<h1>Title</h1>\n<p>first</p>\n", "- a\n- b")


def test_the_renderer_outlasts_a_caller_that_leaves_a_long_text_and_its_process():
    async def run():
        rendering._HELPERS.close_idle()
        renderer, others = Renderer(), set(psutil.Process().children())
        leaving = asyncio.create_task(renderer.whole("*left*"))
        await asyncio.sleep(0)
        leaving.cancel()
        assert await renderer.whole("*next*") == "<p><em>next</em></p>\n"

        growing, long = GrowingText(renderer), "<" * (MOST_CHARACTERS + 1)
        growing.add(long)
        assert await growing.news() == {"text": long, "settled": "", "open": plain(long)}
        growing.add("more")
        assert await growing.news(last=True) == {"text": "more"}

        (process,) = set(psutil.Process().children()) - others
        process.kill()
        assert await renderer.whole("*a*") in (plain("*a*"), "<p><em>a</em></p>\n")
        assert await renderer.whole("*b*") == "<p><em>b</em></p>\n"

    asyncio.run(run())


def test_a_text_that_overruns_its_cpu_time_is_shown_plain(monkeypatch):
    monkeypatch.setattr(rendering, "MOST_SECONDS", 0.001)
    text = "- *a*\n" * 30_000
    assert asyncio.run(Renderer().whole(text)) == plain(text)
