import codecs

import pytest

from radial_attn import InputError
from radial_attn.io.prompts import Prompt, read_caption, read_prompts

PROMPTS = [
    'A cat, asleep; a sign says "shh"',
    "一只猫在草地上走",
    "Café à l'aube 🌅",
    "قطة تمشي",
    '"Go" or "stop"',
    "#1 fan",
]
CLEAN = "\n".join(PROMPTS) + "\n"


def read(tmp_path, data):
    (tmp_path / "prompts.txt").write_bytes(data)
    return read_prompts(tmp_path / "prompts.txt")


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(CLEAN.encode(), id="clean"),
        pytest.param(CLEAN.strip().encode(), id="no-last-newline"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r\r\n").encode(), id="crcrlf"),
        pytest.param(CLEAN.replace("\n", "\r").encode(), id="cr"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="notepad-unicode"),
        pytest.param(codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(CLEAN.encode("utf-16-le"), id="utf-16-unmarked"),
        pytest.param(CLEAN.encode("utf-32"), id="utf-32"),
        pytest.param(("\n \n" + CLEAN.replace("\n", " \t\n\u00a0\n  ")).encode(), id="blank-lines"),
        pytest.param(b"".join(f"{p}\n".encode("utf-8-sig") for p in PROMPTS), id="joined-files"),
        pytest.param(CLEAN.replace("é", "e\u0301").encode(), id="decomposed"),
        pytest.param("".join('"' + p.replace('"', '""') + '"\r\n' for p in PROMPTS).encode(), id="spreadsheet"),
    ],
)
def test_a_file_saved_any_way_gives_the_same_prompts(tmp_path, data):
    assert [(prompt.text, prompt.fault) for prompt in read(tmp_path, data)] == [(text, None) for text in PROMPTS]


def test_a_damaged_line_is_marked_and_the_others_are_kept(tmp_path):
    first, control, last = read(tmp_path, b"a cat\n\nbe\x07ll\na dog and a long tail\n")
    assert (first.fault, last.fault, last.line) == (None, None, 4)
    assert control.line == 3 and "U+0007" in control.fault


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
@pytest.mark.parametrize(("text", "encoding"), [("一只猫\n一只狐狸在雪地里奔跑", "gbk"), ("a cat\nun café", "cp1252")])
def test_a_file_in_a_legacy_code_page_is_refused_whole_though_one_line_is_valid_utf_8(tmp_path, text, encoding, ending):
    with pytest.raises(InputError, match="line 2 is not valid Unicode; save the text as UTF-8"):
        read(tmp_path, (text + ending).encode(encoding))


def test_a_quoted_cell_with_line_breaks_is_one_prompt(tmp_path):
    prompts = read(tmp_path, b'a cat\r\n"a fox, ""red"",\n\nin snow"\r\n"an open quote\r\na dog\r\n')
    assert [(prompt.text, prompt.line) for prompt in prompts] == [
        ("a cat", 1), ('a fox, "red", in snow', 2), ('"an open quote', 5), ("a dog", 6)
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"\xef\xbb\xbf\r\n \r\n", "empty"), (bytes(64), "not plain text"), (b"PK\x03\x04x", "not plain")],
)
def test_a_file_with_no_prompts_is_refused(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_prompts(tmp_path / "absent.txt")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_two_stray_quotes_never_join_lines_in_silence(tmp_path, ending):
    with pytest.raises(InputError, match=r"quote that opens line 1 .* only on line 3, .* inches"):
        read(tmp_path, ending.join(['"A fox in snow', "A red ball", 'A monitor of 27"', ""]).encode())
    with pytest.warns(UserWarning, match=r"quote that opens line 2 .* only on line 3, so they make one prompt"):
        prompts = read(tmp_path, ending.join(["a cat", '"a fox,', 'in snow"', ""]).encode())
    assert [prompt.text for prompt in prompts] == ["a cat", "a fox, in snow"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "texts"),
    [
        (b'"a poster\nfrom 1984"\r\na cat\r\n', ["a poster from 1984", "a cat"]),
        (b'"a ""red"" poster\nfrom 1984"\n', ['a "red" poster from 1984']),
        (b'A monitor of 27"\n"A fox\n"Go" it says\n', ['A monitor of 27"', '"A fox', '"Go" it says']),
    ],
)
def test_quotes_that_have_one_meaning_need_no_message(tmp_path, data, texts):
    assert [prompt.text for prompt in read(tmp_path, data)] == texts


def test_a_captions_own_quotes_stay(tmp_path):
    (tmp_path / "a.txt").write_text('A sign says\n"Stop"\n')
    assert read_caption(tmp_path / "a.txt") == 'A sign says "Stop"'


@pytest.mark.parametrize(
    ("line", "count", "cause"),
    [
        (b"a cat\n", 2_300_000, "limit of 1,000,000 lines"),
        (b"\r", 2_300_000, "limit of 1,000,000 lines"),
        (b"a cat\n", 100_001, "over the limit of 100,000"),
        (b"cat ", 25_001, "line 1 has 100,004 characters, over the limit of 100,000"),
    ],
)
@pytest.mark.parametrize("reader", [read_prompts, read_caption])
def test_a_file_past_a_limit_is_refused(tmp_path, reader, line, count, cause):
    (tmp_path / "a.txt").write_bytes(line * count)
    with pytest.raises(InputError, match=cause):
        reader(tmp_path / "a.txt")


def test_a_prompt_may_reach_the_limit(tmp_path):
    assert read(tmp_path, b"a" * 100_000 + b"\r\n")[0].fault is None
    assert "over the limit of 100,000" in Prompt("a" * 100_001).fault
