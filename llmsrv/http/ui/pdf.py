"""Gives the text of a PDF that the page attaches. A helper process reads it, since a file can make that endless."""

from llmsrv.system.errors import RequestError
from llmsrv.system.helper_pool import HelperPool, OverLimitError

MOST_CHARACTERS = 4 << 20
_MOST_SECONDS = 10
_MOST_BYTES = 512 << 20
_HELPERS = HelperPool("read a PDF", most=1, most_idle=0)


def pdf_text(data: bytes) -> str:
    """Gives the text of all pages. It blocks, so call it off the event loop."""
    try:
        outcome = _HELPERS.run(
            "llmsrv.http.ui.pdf_pages:read", data, MOST_CHARACTERS, seconds=_MOST_SECONDS, most_bytes=_MOST_BYTES
        )
    except OverLimitError as error:
        raise RequestError(f"the PDF could not be read, as {error}; attach fewer of its pages") from error
    text, problem = outcome.result
    if problem:
        raise RequestError(problem)
    return str(text)
