"""Turns TeX into MathML that is safe to show, and that a browser spaces and wraps as TeX would."""

import re
from html import escape, unescape
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement

from latex2mathml.commands import FUNCTIONS
from latex2mathml.converter import convert_to_element

_DEFINITION = re.compile(r"\\(?:(?:re)?new(?:command|environment)|def|DeclareMathOperator)(?![a-zA-Z])")
_SPELLINGS = {  # of what the converter does not know, or gets wrong
    r"\\\\(?![\[*])": r"\\\\ ",  # first, so that no later one takes the end of a line break for the start of a command
    r"(\\(?:begin|end))\{aligned\}": r"\1{align*}",
    r"(\\(?:begin|end))\{dcases\}": r"\1{cases}",
    r"\\begin\{([pbBvV]matrix)\*?\}(?:(?<=\*\})\[[lcr]\])?": r"{\\begin{\1}",  # or brackets grow with their neighbours
    r"\\end\{([pbBvV]matrix)\*?\}": r"\\end{\1}}",
    r"(\\[dt]?binom)\s*(\d)": r"\1{\2}",
    r"\\arg(?![a-zA-Z])": r"\\operatorname{arg}",
    r"\\(?:backslash|setminus)(?![a-zA-Z])": r"\\smallsetminus",  # which far more fonts have
    r"\\(?:nonumber|notag)(?![a-zA-Z])|\\label\{[^{}]*\}": "",
}
_SCRIPTS = {"msub": 1, "msup": 1, "msubsup": 2}  # how many each has after its base
_TEXT = re.compile(r"\\(?:text[a-z]*|mbox)\s*\{(?:[^{}\\]|\\.)*\}")
_ESCAPED = re.compile(r"\\([%&$_#{}])")
_PERCENT = re.compile(r"(?<=[\d}])%")  # which TeX would take for a comment
_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]{1,6};")
_LONG = 30  # characters of TeX, past which an inline formula may not fit a phone's line
_THIN = "0.1667em"
_BREAKS_AFTER = frozenset("=+<>≤≥≈≠≡→⇒\N{MINUS SIGN}\N{MULTIPLICATION SIGN}·⋅,")

# An menclose becomes an mrow, which the style sheet draws alike in all browsers.
_TAGS = re.compile(
    "math|mrow|mi|mn|mo|mtext|mspace|mfrac|msqrt|mroot|mstyle|mpadded|mphantom"
    "|msub|msup|msubsup|munder|mover|munderover|mtable|mtr|mtd"
)
_ATTRIBUTES = re.compile(
    "display|displaystyle|scriptlevel|mathvariant|stretchy|fence|form|accent|accentunder|largeop|movablelimits"
    "|minsize|maxsize|lspace|rspace|linethickness|width|columnalign|notation"
)


def formula_html(tex: str, *, displayed: bool) -> str | None:
    """Converts TeX, or gives None for what is not a formula."""
    if _DEFINITION.search(tex):  # a few macros can expand without bound
        return None
    try:
        root = convert_to_element(_for_converter(tex), display="block" if displayed else "inline")
        for element in list(root.iter()):
            _group_base(element)
            _break_lines(element)
        _space_functions(root)
        if displayed:
            return f'<span class="formula" tabindex="0">{_markup(root)}</span>'
        if len(tex) <= _LONG:
            return _markup(root)
        return "".join(f'<span class="term"><math>{_markup(term)}</math></span>' for term in _terms(root[0]))
    except Exception:  # the converter's errors share no base
        return None


def _for_converter(tex: str) -> str:
    """Rewrites what the converter gets wrong. In text it would show an escape's backslash."""
    tex = _TEXT.sub(lambda text: _ESCAPED.sub(lambda found: f"&#x{ord(found[1]):X};", text[0]), tex)
    tex = re.sub(f"({_TEXT.pattern})|{_PERCENT.pattern}", lambda found: found[1] or r"\%", tex)
    for pattern, spelling in _SPELLINGS.items():
        tex = re.sub(pattern, spelling, tex)
    return tex


def _group_base(element: Element) -> None:
    """Gives scripts one base. After several, as in a binomial, a browser would set an exponent on the line."""
    count = len(element) - _SCRIPTS.get(element.tag, len(element))
    if count > 1:
        base = Element("mrow")
        base.extend(element[:count])
        element[:count] = [base]


def _break_lines(row: Element) -> None:
    """Stacks the lines of a row, which a browser would run together."""
    lines = [list(line) for is_break, line in groupby(row, lambda child: "linebreak" in child.attrib) if not is_break]
    if row.tag == "mrow" and len(lines) > 1:
        row[:] = [Element("mtable", displaystyle="true")]
        for line in lines:
            SubElement(SubElement(row[0], "mtr"), "mtd").extend(line)


def _text(element: Element) -> str:
    return _REFERENCE.sub(lambda found: unescape(found[0]), element.text or "")


def _ends_operand(element: Element) -> bool:
    return element.tag != "mo" or _text(element) in (")", "]", "}", "!")


def _space_functions(root: Element) -> None:
    """Sets a name such as log apart from its neighbours. The converter makes it a variable, which has no space."""
    for row in root.iter():
        if row.tag in (*_SCRIPTS, "mfrac"):
            continue
        for place, child in enumerate(row):
            name = child[0] if child.tag in _SCRIPTS else child
            if name.tag == "mi" and f"\\{name.text}" in FUNCTIONS:
                before = place > 0 and _ends_operand(row[place - 1])
                after = place + 1 < len(row) and row[place + 1].tag != "mo"
                name.tag = "mo"
                name.attrib |= {"lspace": _THIN if before else "0em", "rspace": _THIN if after else "0em"}


def _terms(row: Element) -> list[Element]:
    """Splits a formula after its operators, since a browser breaks no line within one."""
    terms = [Element("mrow")]
    for place, child in enumerate(row):
        terms[-1].append(child)
        is_infix = child.tag == "mo" and 0 < place < len(row) - 1 and _ends_operand(row[place - 1])
        if is_infix and _text(child) in _BREAKS_AFTER:
            child.set("form", "infix")
            terms.append(Element("mrow"))
    return terms


def _markup(element: Element) -> str:
    """Writes MathML safely. The converter's own serializer unescapes text, and passes on links and styles."""
    tag = element.tag if _TAGS.fullmatch(element.tag) else "mrow"
    kept = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if _ATTRIBUTES.fullmatch(name))
    return f"<{tag}{kept}>{escape(_text(element))}{''.join(map(_markup, element))}</{tag}>"
