import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from llmsrv.system.errors import ServerError
from llmsrv.system.helper_pool import HelperPool, OverLimitError

LIMITS = {"seconds": 30, "most_bytes": 200 << 20}


@pytest.fixture
def pool():
    pool = HelperPool("test", most=2, most_idle=2, spare_for="os")
    yield pool
    pool.close_idle()


def pid_of(pool):
    return pool.run("os:getpid", **LIMITS).result


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_helper_is_kept_until_it_dies(pool):
    first = pid_of(pool)
    assert pid_of(pool) == first
    with pytest.raises(OverLimitError):
        pool.run("os:kill", first, signal.SIGKILL, **LIMITS)
    second = psutil.Process(pid_of(pool))
    second.kill()
    wait_until(lambda: has_ended(second) and (not second.is_running() or second.num_threads() <= 1))
    assert pid_of(pool) not in (first, second.pid)


def test_a_helper_that_has_grown_is_not_kept(pool):
    first = pid_of(pool)
    pool.run("builtins:exec", "import os, time; os.kept = b'a' * (100 << 20); time.sleep(0.02)", **LIMITS)
    assert pid_of(pool) != first


def test_a_job_does_not_wait_for_another_and_the_helpers_are_bounded(pool, tmp_path):
    started, done = tmp_path / "started", tmp_path / "done"
    waits = f"import os, time\nos.mkdir({str(started)!r})\nwhile not os.path.exists({str(done)!r}): time.sleep(0.01)"
    with ThreadPoolExecutor(6) as threads:
        slow = threads.submit(pool.run, "builtins:exec", waits, **LIMITS)
        try:
            wait_until(started.exists)
            assert len(set(threads.map(pid_of, [pool] * 20))) == 1
        finally:
            done.touch()
        assert slow.result().result is None


def test_a_failure_is_logged_without_its_data(pool, capfd):
    with pytest.raises(ServerError, match="failed to test"):
        pool.run("builtins:int", "a secret", **LIMITS)
    log = capfd.readouterr().err
    assert "ValueError" in log and "secret" not in log


def test_closing_leaves_no_process_and_no_file(pool):
    process = psutil.Process()
    children, files = set(process.children()), process.num_fds()
    assert pool.run("builtins:len", "a" * 2**20, **LIMITS).result == 2**20
    pool.close_idle()
    assert set(process.children()) <= children and process.num_fds() <= files


def test_busy_and_idle_helpers_end_when_their_server_is_killed(tmp_path):
    job = f"import os, time; os.mkdir({str(tmp_path / 'started')!r}); time.sleep(60)"
    code = (
        "from llmsrv.system.helper_pool import HelperPool\n"
        f"HelperPool('test', most=2, most_idle=2, spare_for='os').run('builtins:exec', {job!r}, **{LIMITS})"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as server:
        try:
            wait_until((tmp_path / "started").exists)
            helpers = psutil.Process(server.pid).children()
        finally:
            server.kill()
    assert len(helpers) == 2
    wait_until(lambda: all(map(has_ended, helpers)))
