import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from gradwood.runtime.files import atomic_writer, locked, remove_partials
from gradwood.runtime.naming import existing_names, free_name


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(code, **keywords):
    script = f"import os, signal\nfrom gradwood.runtime.files import atomic_writer\n{code}"
    return subprocess.run([sys.executable, "-c", script], **keywords)


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_partial_file_is_never_more_public_than_the_one_it_replaces(mode):
    Path("out").touch()
    os.chmod("out", mode)
    with atomic_writer("out"):
        (partial,) = Path().glob(".out.*")
        assert not stat.S_IMODE(partial.stat().st_mode) & ~mode
    assert stat.S_IMODE(os.stat("out").st_mode) == mode


def test_sigterm_leaves_the_old_files_and_no_partial_ones():
    Path("a").write_text("old")
    code = "with atomic_writer('a'), atomic_writer('b'): signal.raise_signal(signal.SIGTERM)"
    assert python(code).returncode == -signal.SIGTERM
    assert os.listdir() == ["a"] and Path("a").read_text() == "old"


def test_writing_leaves_the_handler_of_sigterm_as_it_was():
    before = signal.getsignal(signal.SIGTERM)
    with atomic_writer("a"), atomic_writer("b"):
        pass
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_a_redirected_descriptor_is_appended_to(name):
    Path("log").write_text("old,")
    with open("log", "a") as log:
        python(f"with atomic_writer({name!r}) as it: it.write(b'new')", stdout=log, check=True)
    assert Path("log").read_text() == "old,new"


def test_only_a_dead_writers_partial_file_is_removed():
    Path(".out.0123abcd.partial").write_text("killed")
    with atomic_writer("out") as stream:
        remove_partials("out")
        stream.write(b"alive")
    assert os.listdir() == ["out"] and Path("out").read_text() == "alive"


def test_a_lock_is_held_to_the_end_of_its_block():
    with locked("."), locked(".", wait=False) as is_free:
        assert not is_free
    with locked(".", wait=False) as is_free:
        assert is_free


def test_a_free_name_is_ours_or_unused():
    wanted = Path("a[1].gw")
    assert free_name(wanted) == wanted
    for name in "a[1].gw", "a[1]-10.gw", "a[1]-3.gw", "a[1]-03.gw":
        Path(name).touch()
    Path("a[1]-2.gw").symlink_to("nowhere")
    assert [it.stem[4:] for it in existing_names(wanted)] == ["", "-2", "-3", "-10"]
    assert free_name(wanted) == Path("a[1]-4.gw")
    assert free_name(wanted, lambda path: "3" in path.name) == Path("a[1]-3.gw")
    assert free_name(wanted, lambda path: "10" in path.name) == Path("a[1]-4.gw")
