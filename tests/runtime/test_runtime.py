import os
import subprocess
import sys
import zipfile
from collections import deque

import numpy as np
import pytest

from gradwood.runtime.counter_rng import key_for, mix, uniforms
from gradwood.runtime.errors import GradwoodError, import_extra, suggest
from gradwood.runtime.files import atomic_writer, read_container, write_container
from gradwood.runtime.threads import run_over_range, run_parallel, run_queue


def test_mix_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert mix(np.uint64(0), np.arange(3, dtype=np.uint64)).tolist() == published


def test_draws_are_uniform_and_differ_by_key():
    a, b = (uniforms(key_for(seed, "rows"), np.arange(20_000)) for seed in range(2))
    np.testing.assert_allclose(np.histogram(a, 10, (0, 1))[0], 2000, rtol=0.08)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.03


@pytest.mark.parametrize("size", [0, 5, 100, 1001])
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_parts_cover_the_range_in_whole_grains(size, threads):
    parts = run_over_range(range, size, threads, grain=16)
    assert [i for part in parts for i in part] == list(range(size))
    assert len(parts) <= threads and all(part.start % 16 == 0 for part in parts)


def test_an_error_on_another_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_parallel(lambda index: 1 / (index - 2), 3)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["model"] and path.read_bytes() == b"old"


def test_a_write_error_names_the_users_path(tmp_path):
    path = tmp_path / "absent" / "model"
    with pytest.raises(FileNotFoundError) as caught, atomic_writer(path):
        pass
    assert caught.value.filename == str(path)


def test_container_round_trip_and_refusals(tmp_path):
    path = tmp_path / "a.zip"
    write_container(path, "box", 2, {"name": "收入"}, {"member": b"123"})
    manifest, members = read_container(path, "box", 2)
    assert (manifest["name"], members) == ("收入", {"member": b"123"})
    with pytest.raises(GradwoodError, match="Upgrade gradwood"):
        read_container(path, "box", 1)
    with pytest.raises(GradwoodError, match="holds a box, not a crate"):
        read_container(path, "crate", 2)
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(GradwoodError, match="cut off or damaged"):
            read_container(path, "box", 2)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", bytes(10_000_000))
    with pytest.raises(GradwoodError, match="far more data"):
        read_container(path, "box", 2)


def test_messages_give_the_fix():
    assert suggest("CHURM", ["tenure", "Churn"]) == " Did you mean 'Churn'?"
    assert suggest("zzz", ["tenure"]) == ""
    with pytest.raises(ImportError, match=r"\.\[torch\]"):
        import_extra("not_installed_anywhere", "torch", "gw.Trainer")


def test_a_cached_kernel_follows_its_callee_in_another_file(tmp_path):
    header = "from gradwood.runtime.kernels.jit import inline, kernel\n"
    (tmp_path / "caller.py").write_text(
        header + "from gradwood_callee import inner\n@kernel\ndef outer(): return inner()\n"
    )
    for value in (1, 22):
        (tmp_path / "gradwood_callee.py").write_text(
            header + f"@inline\ndef inner(): return {value}"
        )
        command = [sys.executable, "-c", "import caller; print(caller.outer())"]
        assert int(subprocess.check_output(command, cwd=tmp_path)) == value


def test_importing_the_package_loads_nothing_heavy():
    code = "import gradwood, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sklearn", "matplotlib", "duckdb", "numba"} & set(loaded)


def test_work_goes_on_after_the_pool_has_closed():
    code = "import atexit, gradwood.runtime.threads as t\n"
    code += "atexit.register(lambda: print(t.run_parallel(abs, 3)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0, 1, 2]\n"


def test_a_queue_takes_added_items_and_is_emptied_by_an_error():
    queue, done = deque([3, 2]), []

    def count_down(number):
        done.append(1 / number)
        if number > 1:
            queue.append(number - 1)

    run_queue([count_down] * 2, queue)
    assert sorted(done) == [1 / 3, 1 / 2, 1 / 2, 1, 1]
    queue.extend([0, 1])
    with pytest.raises(ZeroDivisionError):
        run_queue([count_down], queue)
    assert not queue and len(done) == 5
