"""A text file reads the same in every encoding that editors and spreadsheets save."""

import pytest

from steplab.core.errors import InputError
from steplab.readers.text import read_text

TEXTS = {
    "one letter": "café\n",
    "no line end": "Müller",
    "euro": "series,time,value\n€,1,2\n",
    "colour codes": "\x1b[31mFAIL\x1b[0m\n" * 5,
    "late accent": "resnet18,1,2.5\n" * 20_000 + "café,1,2\n",
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_gives_the_same_text(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("data", [bytes(range(256)), b"caf\x81\n", "café".encode("utf-16")[:-1]])
def test_other_bytes_are_refused(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(tmp_path / "file")
