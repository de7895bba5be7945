import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmfleet.core.errors import ConfigError
from warmfleet.core.textfile import Line, one_object_a_line, read_lines, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


class Trickle(io.RawIOBase):
    """Gives a few bytes at a time and cannot seek, like a pipe."""

    def __init__(self, data, size):
        self._data, self._size = io.BytesIO(data), size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[: self._size])


def piped(data, size):
    return io.BufferedReader(Trickle(data, size))


@given(
    lines=st.lists(st.text("a \t\u00e9\u4e2d\U0001f600\u2028\x85\x0c", max_size=5), max_size=6),
    encoding=st.sampled_from(ENCODINGS),
    mark=st.sampled_from(["", "\ufeff"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    size=st.sampled_from([1, 2, 3, 7, 1000]),
)
def test_every_way_to_save_a_file_reads_alike(lines, encoding, mark, ending, size):
    lines = ["{}", *lines]
    data = (mark + ending.join(lines)).encode(encoding)
    wanted = [Line(number, text) for number, text in enumerate(lines, 1) if text.strip()]
    assert list(read_lines(piped(data, size))) == wanted
    assert read_text(piped(data, size)) == "\n".join(lines)


def test_a_line_that_does_not_decode_is_named_and_reading_goes_on():
    data, problem = b"a\nb\xe9\nc", "is not valid UTF-8"
    assert list(read_lines(io.BytesIO(data))) == [Line(1, "a"), Line(2, "", problem), Line(3, "c")]
    with pytest.raises(ConfigError, match=f"line 2 {problem}"):
        read_text(io.BytesIO(data))


def test_a_file_cut_inside_a_character_has_a_bad_last_line():
    assert list(read_lines(io.BytesIO("a\n\u4e2d".encode()[:-1])))[-1].problem


def test_a_line_past_the_limit_is_skipped_in_bounded_memory(tmp_path):
    path = tmp_path / "long.txt"
    path.write_bytes(b"x" * 100 + b"\n" + b"y" * 2**24 + b"\nz")
    tracemalloc.start()
    lines = list(read_lines(path, max_chars=100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lines == [Line(1, "x" * 100), Line(2, "", "is longer than 100 characters"), Line(3, "z")]
    assert peak < 2**22
    with pytest.raises(ConfigError, match="longer than 100"):
        read_text(path, max_chars=100)


def test_json_lines_that_were_joined_lose_each_mark():
    data = b"".join(part.encode("utf-8-sig") for part in ["{}\n", "\n", "{}\n"])
    lines = one_object_a_line(read_lines(io.BytesIO(data)), "joined")
    assert list(lines) == [Line(1, "{}"), Line(3, "{}")]


def test_a_replacement_character_that_was_saved_is_text():
    assert read_text(io.BytesIO("a \ufffd".encode())) == "a \ufffd"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_damaged_utf_16_is_refused(encoding):
    half_a_pair = "\ufeffa\n\ud83d\nc\n".encode(encoding, "surrogatepass")
    cut_short = "\ufeffa\nb".encode(encoding)[:-1]
    for data in (half_a_pair, cut_short):
        with pytest.raises(ConfigError, match="is not valid UTF-16"):
            list(read_lines(io.BytesIO(data)))


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_a_path_that_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match=f"Cannot read {tmp_path}"):
        list(read_lines(tmp_path / name))
