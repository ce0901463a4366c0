import pytest

from dataserver_client.common.text_files import decode_text, read_text
from dataserver_client.errors import DatasetError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def table(words):
    return "file,label\n" + "".join(f"{n}.png,{word}\n" for n, word in enumerate(words.split()))


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_unicode_needs_no_warning(encoding, ending):
    text = table("é 猫 plain")
    decoded = decode_text(text.replace("\n", ending).encode(encoding), "a.csv")
    assert (decoded.text, decoded.warnings) == (text, [])


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        *((words, "cp1252") for words in ("é", "Straße Käse", "naïve", "niño 25°C", "“it” €5")),
        ("猫 狗 汽车", "gb18030"),
        ("猫 犬 くるま", "cp932"),
        ("고양이 강아지", "cp949"),
    ],
)
def test_other_encodings_are_read_and_named(words, encoding):
    decoded = decode_text(table(words).encode(encoding), "a.csv")
    assert decoded.text == table(words)
    (warning,) = decoded.warnings
    assert f"a.csv is not UTF-8, and is read in the encoding {encoding}" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_be_on_the_last_line(encoding):
    text = "a.png 1\n" * 100_000 + "é.png 2\n"
    assert decode_text(text.encode(encoding), "a.txt").text == text


def test_a_given_encoding_is_used_or_refused():
    content = table("dog кошка").encode("cp1251")
    decoded = decode_text(content, "a.csv", "cp1251")
    assert (decoded.text, decoded.warnings) == (table("dog кошка"), [])
    with pytest.raises(DatasetError, match=r"line 3 of a\.csv is not text in the encoding utf-8"):
        decode_text(content, "a.csv", "utf-8")


def test_a_head_may_end_inside_a_letter(tmp_path):
    (tmp_path / "a.txt").write_text("猫狗猫狗", "utf-8")
    assert read_text(tmp_path / "a.txt", size=10).text == "猫狗猫"


@pytest.mark.parametrize(
    "text", ["", "raccoon\n", "<annotation>\n\t<folder>images</folder>\n", "a\x1a"]
)
def test_ascii_is_utf_8(text):
    decoded = decode_text(text.encode(), "a.txt")
    assert (decoded.text, decoded.encoding.name, decoded.warnings) == (text, "utf-8", [])


def test_a_replacement_character_is_text_like_any_other():
    assert decode_text("caf\ufffd".encode(), "a.txt").warnings == []
