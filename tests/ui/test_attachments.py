"""PDFs and images in the page, in Chromium."""

import base64
import json
from io import BytesIO

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from llmsrv.formats.hub import repositories
from tests.media.pictures import data_url, noise, saved, sign
from tests.models.tower_files import write_folder
from tests.server.running import serve
from tests.ui.browser import check_accessibility

pytestmark = pytest.mark.slow

HAND_OVER = """(input, [how, name, base64]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))], name));
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true };
  input.dispatchEvent(how === "paste" ? new ClipboardEvent(how, options) : new DragEvent(how, options));
}"""


def hand_over(tab, how, name, file):
    tab.input.evaluate(HAND_OVER, [how, name, base64.b64encode(file).decode()])


def printed(profile, html):
    """A PDF as Chromium prints it."""
    page = profile.new_page()
    page.set_content(html)
    return page.pdf()


def test_a_pdf_attaches_as_its_text_and_large_drafts_outlast_a_reload(sent, tab, profile):
    problem = tab.page.locator("#composer-problem")
    tab.choose("Attach files", "scan.pdf", printed(profile, "<hr>"))
    expect(problem).to_contain_text("“scan.pdf” was not attached. The PDF has no text")
    pdf = printed(profile, "<p style='break-after: page'>Größe: 16 <b>tokens</b></p><p>The second page</p>")
    tab.choose("Attach files", "no-ending", pdf)
    expect(tab.button("Remove no-ending")).to_be_visible()
    for name in ("a.txt", "b.txt"):  # together they are more than a tab's own storage holds
        tab.choose("Attach files", name, b"line\n" * 700_000)
        expect(tab.button(f"Remove {name}")).to_be_visible()
    tab.reload()
    for name in ("a.txt", "b.txt"):
        tab.button(f"Remove {name}").click()
    tab.exchange("Read it", "ok")
    assert (
        sent[0]["messages"][0]["content"] == "File: no-ending\n```\nGröße: 16 tokens\n\nThe second page\n```\n\nRead it"
    )


def test_a_refused_image_is_named_and_can_be_removed(sent, visit, tmp_path):
    with serve(write_folder(tmp_path / "seeing", "qwen3vl"), "--chat-template", "chatml", "-n", 2) as server:
        tab = visit(server.url).ready()
        good = saved(noise(32, 24))
        # The browser passes over what precedes a JPEG's frame, and the server only over so much.
        odd = b"\xff\xd8" + b"\xff\xfe\0\2" * 3000 + saved(noise(32, 24), "JPEG")[2:]
        for name, file in (("good.png", good), ("odd.jpg", odd)):
            tab.choose("Attach files", name, file)
            expect(tab.button(f"Remove {name}")).to_be_visible()
        for words in ("one", "two"):
            tab.send(words)
            expect(tab.questions.last).to_have_text(words)
            expect(tab.page.locator("#notice")).to_contain_text("“odd.jpg” is a JPEG")
        tab.button("Edit that message").click()
        tab.button("Remove odd.jpg").click()
        tab.button("Send as a new version").click()
        tab.finished()
        expect(tab.page.locator("#notice")).to_be_empty()
        image = {"type": "image_url", "image_url": {"url": data_url(good)}}
        assert sent[-1]["messages"] == [{"role": "user", "content": [image, {"type": "text", "text": "one"}]}]


def test_smolvlm_reads_a_pasted_word_and_the_chat_keeps_the_image(sent, visit):
    folder, file = repositories.download("HuggingFaceTB/SmolVLM-256M-Instruct"), saved(sign("TIGER"))
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    with serve(folder, "-t", 2, "--temp", 0, "-n", 12, "--image-max-tokens", 64) as server:
        tab = visit(server.url).ready()
        tab.choose("Attach files", "cut.png", file[:40])
        expect(tab.page.locator("#composer-problem")).to_contain_text("“cut.png” is damaged")
        hand_over(tab, "paste", "sign.png", file)
        expect(tab.button("Remove sign.png")).to_be_visible()
        tab.send("What word is written in the image?")
        expect(tab.texts).to_contain_text("tiger", ignore_case=True)
        tab.finished()
        assert sent[0]["messages"][0]["content"][0]["image_url"]["url"] == data_url(file)

        hand_over(tab, "drop", "photo.jpg", saved(noise(2600, 1800), "JPEG", exif=sideways))
        expect(tab.button("Remove photo.jpg")).to_be_visible()
        tab.reload()
        expect(tab.page.get_by_role("img", name="sign.png")).to_have_js_property("naturalWidth", 512)
        photo = tab.page.locator("#attached img").get_attribute("src").partition(",")[2]
        assert Image.open(BytesIO(base64.b64decode(photo))).size == (1704, 2461)  # upright, and 4 megapixels
        check_accessibility(tab.page)
        exported = json.loads(tab.export())["chats"][0]["messages"][0]
        assert exported["files"] == [{"name": "sign.png", "image": data_url(file)}]
