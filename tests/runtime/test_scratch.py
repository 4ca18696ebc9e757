import errno
import gc
import os

import numpy as np
import psutil
import pytest

from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError

MB = 2**20


def test_what_is_rewritten_goes_to_disk_last_and_freeing_makes_room(monkeypatch, tmp_path):
    monkeypatch.setattr(scratch, "own_memory", lambda: 0)
    monkeypatch.setattr(scratch, "_held", {})
    with scratch.limited(100 * MB, tmp_path):
        arrays = [scratch.zeros(30 * MB, np.uint8, rewritten=hot) for hot in (0, 0, 1, 1)]
        assert list(map(scratch.on_disk, arrays)) == [False, True, False, True]
        for array in arrays:
            assert array.ctypes.data % 64 == 0 and not array[::4096].any()
            array[-1] = 1
        assert not list(tmp_path.iterdir())
        del arrays, array
        gc.collect()
        assert not scratch.on_disk(scratch.zeros(30 * MB, np.uint8))
    assert scratch.limit() == scratch.default_limit()


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="reserves space by writing")
def test_a_full_disk_is_a_clear_error(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(GradwoodError, match=f"8.0 MB .* {tmp_path}: No space left"):
        scratch.zeros(10**6, float, folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_sizes_are_read_as_people_write_them():
    written = ["1GB", "1.5 GiB", "512m", " 2 kb ", 1000, "0.5T", 1e9]
    expected = [10**9, 3 * 2**29, 512 * 10**6, 2000, 1000, 5 * 10**11, 10**9]
    assert list(map(scratch.parse_size, written)) == expected
    for bad in "", "-1GB", "GB", "1 gallon", "nan":
        with pytest.raises(GradwoodError, match="like 1GB"):
            scratch.parse_size(bad)


def test_with_every_temporary_folder_full_the_error_lists_them(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr("tempfile._candidate_tempdir_list", lambda: [str(tmp_path / "full")])
    with pytest.raises(GradwoodError, match=r"full'\]: each is full.*scratch="):
        scratch.folder()


def test_a_limit_still_holds_without_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    monkeypatch.setattr(scratch, "_held", {})

    assert scratch.own_memory() == 0
    with scratch.limited(100 * MB, tmp_path):
        arrays = [scratch.zeros(30 * MB, np.uint8) for _ in range(2)]
    assert list(map(scratch.on_disk, arrays)) == [False, True]
