import pytest

from llmsrv.system.text_files import read_text


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["a\n\nb\n", "日本\nclé 😀"])
def test_a_file_with_a_byte_order_mark(tmp_path, text, encoding, line_end):
    (file := tmp_path / "a").write_bytes(f"\ufeff{text}".replace("\n", line_end).encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize(
    "text, encoding", [("", "utf-8"), ("日本", "utf-8"), ("a\n日本", "utf-16-le"), ("é\n日本", "utf-16-be")]
)
def test_a_file_without_one(tmp_path, text, encoding):
    (file := tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"a\ncaf\xe9\n", "line 2 is not UTF-8; save"),
        ("ab".encode("utf-16")[:-1], "line 1 is not UTF-16"),
        (b"a" * 101, "it is over"),
        (None, "No such file"),
    ],
)
def test_an_error_names_the_file_and_the_cause(tmp_path, data, cause):
    file = tmp_path / "notes.txt"
    if data is not None:
        file.write_bytes(data)
    with pytest.raises(ValueError, match=rf"notes\.txt.*{cause}"):
        read_text(file, most_bytes=100)
