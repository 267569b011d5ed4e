"""Progress on a terminal and off one, and a log that nobody reads."""

import fcntl
import io
import itertools
import logging
import os
import pty
import struct
import termios
from types import SimpleNamespace

import pytest

from threaded_engine import LoadProgress
from threaded_serve.cli import console, spool

MODEL = "org/" + "long-name-" * 20


def downloaded(done):
    return LoadProgress(MODEL, "download", done * 10**6, 724 * 10**6, MODEL)


@pytest.mark.parametrize("seconds", [0.1, 10, 10_000])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_bar_counts_bytes_and_gives_way_to_the_log(monkeypatch, encoding, seconds):
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=itertools.count(0, seconds).__next__))
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w", encoding=encoding) as stream:
        shown = console.Console(stream)
        shown.progress(downloaded(181))
        shown.handle(logging.makeLogRecord({"msg": "a line"}))
        shown.progress(downloaded(362))
        shown.progress(downloaded(724))
        print("END", file=stream, flush=True)
        with open(screen, encoding=encoding, newline="\n") as reader:
            written = reader.readline() + reader.readline()
    _, quarter, line, half, end = written.split("\r\x1b[K")
    assert " 25%|" in quarter and "181MB/724MB" in quarter and "362MB/724MB" in half
    assert (len(quarter), half.endswith("left"), line, end) == (79, True, "a line\r\n", "END\r\n")


def test_off_a_terminal_there_is_a_line_now_and_then(monkeypatch, caplog):
    shown = console.Console(stream := io.StringIO())
    with caplog.at_level(logging.INFO, "threaded_engine"):
        for done in range(725):
            monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda now=done / 64: now))
            shown.progress(downloaded(done))
    lines = [line.removeprefix(f"Downloading {MODEL}: ") for line in caplog.messages]
    assert lines[1:] == ["44% (320MB of 724MB)", "88% (640MB of 724MB)", "100% (724MB of 724MB)"]
    assert stream.getvalue() == ""


def test_a_log_that_is_not_read_blocks_nothing_and_says_what_it_lost(monkeypatch):
    monkeypatch.setattr(spool, "MAX_WRITES", 4)
    reading, writing = os.pipe()
    line = b"x" * 2**18 + b"\n"  # more than a pipe holds
    with spool.Spool(writing) as log, open(reading, "rb") as reader:
        for _ in range(20):
            log.write(line)
        assert [reader.readline() for _ in range(4)] == [line] * 4
        log.write(b"last\n")
        rest = list(iter(reader.readline, b"last\n"))
    os.close(writing)
    lost = sum(int(each.split()[-2]) for each in rest if each != line)
    assert lost > 0 and 4 + rest.count(line) + lost == 20
