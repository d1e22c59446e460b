"""TeX in Markdown: finds it between $, $$, \\( \\) or \\[ \\], and turns it into MathML."""

import re
from html import escape, unescape
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_MOST_CHARACTERS = 4000
_BODY = rf"(.{{1,{_MOST_CHARACTERS}}}?)"
_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_DISPLAYED = re.compile(rf"\$\${_BODY}\$\$|\\\[{_BODY}\\\]", re.DOTALL)
# A dollar must touch its formula and no digit may follow it, which leaves "$5 and $6" alone.
_INLINE = re.compile(rf"\\\({_BODY}\\\)|\$(?!\s)((?:[^$\\`\n]|\\.){{1,{_MOST_CHARACTERS}}})(?<!\s)\$(?!\d)", re.DOTALL)
_DEFINITION = re.compile(r"\\(?:(?:re)?new(?:command|environment)|def|DeclareMathOperator)(?![a-zA-Z])")
_ALIGNED = re.compile(r"(\\(?:begin|end))\{aligned\}")
_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]{1,6};")

_TAGS = re.compile(
    "math|mrow|mi|mn|mo|mtext|mspace|mfrac|msqrt|mroot|mstyle|mpadded|mphantom|menclose"
    "|msub|msup|msubsup|munder|mover|munderover|mtable|mtr|mtd"
)
_ATTRIBUTES = re.compile(
    "display|displaystyle|scriptlevel|mathvariant|stretchy|fence|form|accent|accentunder|largeop|movablelimits"
    "|minsize|maxsize|lspace|rspace|linethickness|width|columnalign|notation"
)


def inline_rule(state: StateInline, silent: bool) -> bool:
    displayed = _DISPLAYED.match(state.src, state.pos, state.posMax)
    found = displayed or _INLINE.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content, token.markup, token.block = found[1] or found[2], found[0], bool(displayed)
    state.pos = found.end()
    return True


def block_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Makes one paragraph of a displayed formula, whose lines could pass for a list or a heading."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    closer = _CLOSERS.get(line(start)[:2])
    if closer is None or state.is_code_block(start) or closer in line(start)[2:]:
        return False
    if silent:
        return True
    stop = start + 1
    while stop < end and not state.isEmpty(stop) and state.sCount[stop] >= state.blkIndent:
        stop += 1
        if closer in line(stop - 1):
            break
    state.push("paragraph_open", "p", 1).map = [start, stop]
    inline = state.push("inline", "", 0)
    inline.content, inline.children = "\n".join(map(line, range(start, stop))).strip(), []
    state.push("paragraph_close", "p", -1)
    state.line = stop
    return True


def mathml(tex: str, *, displayed: bool) -> str | None:
    """Converts TeX, or gives None for what is not a formula."""
    if _DEFINITION.search(tex):  # a few macros can expand without bound
        return None
    try:
        return _markup(convert_to_element(_ALIGNED.sub(r"\1{align*}", tex), display="block" if displayed else "inline"))
    except Exception:  # the converter's errors share no base
        return None


def _markup(element: Element) -> str:
    """Writes MathML safely. The converter's own serializer unescapes text, and passes on links and styles."""
    tag = element.tag if _TAGS.fullmatch(element.tag) else "mrow"
    kept = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if _ATTRIBUTES.fullmatch(name))
    text = escape(_REFERENCE.sub(lambda found: unescape(found[0]), element.text or ""))
    return f"<{tag}{kept}>{text}{''.join(map(_markup, element))}</{tag}>"
