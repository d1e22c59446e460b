"""Reads the text of a PDF's pages. Only a helper process imports this."""

from contextlib import closing

import pypdfium2
from pypdfium2.raw import FPDF_ERR_PASSWORD

_BROKEN_WORD = "\ufffe"  # PDFium's mark for a hyphen at the end of a line


def read(data: bytes, most_characters: int) -> tuple[str, str]:
    """Gives the text and "", or else "" and what is wrong."""
    pages: list[str] = []
    characters = 0
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            for page in document:
                with closing(page), closing(page.get_textpage()) as letters:
                    pages.append(letters.get_text_range().replace("\r\n", "\n").replace(_BROKEN_WORD, "-\n").strip())
                characters += len(pages[-1])
                if characters > most_characters:
                    return "", f"the PDF has over {most_characters:,} characters; attach fewer of its pages"
    except pypdfium2.PdfiumError as error:
        if error.err_code == FPDF_ERR_PASSWORD:
            return "", "the PDF needs a password; save a copy without one"
        return "", "the PDF is damaged; save it again"
    if not characters:
        return "", "the PDF has no text, as is usual for a scan; attach its pages as images"
    return "\n\n".join(filter(None, pages)), ""
