import pytest

from redcube.models.vocabulary import Vocabulary, tokenize
from redcube.worlds.clevr.parser import parse


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Is a<b, or a >= -3?", "is a < b or a >= - 3"),
        ("红色的cube有几个\N{FULLWIDTH QUESTION MARK}", "红 色 的 cube 有 几 个"),
        ("कितने किताब हैं?", "कितने किताब हैं"),
        ("Any 🍎🍌?", "any 🍎 🍌"),
        ("<image>\nIt's a half-circle; what color?", "it s a half circle ; what color"),
    ],
)
def test_tokenize(text, expected):
    assert tokenize(text) == tuple(expected.split())


def test_version_1_vocabulary_keeps_its_tokenizer():
    stored = Vocabulary(tokenizer_version=1)
    assert stored.extend(["a < 红色"], []).words[2:] == ("a", "红色")


def test_parser_ignores_image_placeholders():
    assert parse("<image>Are there any cubes?") == parse("Are there any cubes?")
