"""Whatever stops a save, the path holds the old file or the new one, whole."""

import os
import shutil
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import briki
from tests.io.files import scratch
from tests.support import tap
from tests.support.device import run_python

# A limit on the size of files makes a write fail midway, as a full disk does. By default its signal kills.
LIMITED_SAVE = """
import resource, signal, sys, briki
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.{action})
save, new = briki.save, dict(a=briki.zeros(1000), b=briki.zeros(100_000))
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
try:
    save(new, {path!r})
except briki.errors.FileError as error:
    print(error)
"""
LIMITS = [0, 20, 2000, 400_000]


def is_untouched(path):
    return briki.load(path)["old"].tolist() == [1, 1, 1]


@tap.each(LIMITS)
def test_a_full_disk_at_byte(limit):
    with scratch() as path:
        briki.save({"old": briki.ones(3)}, path)
        output = run_python(LIMITED_SAVE.format(action="SIG_IGN", limit=limit, path=str(path)))
        assert f"cannot save {path}: File too large" in output, output
        assert is_untouched(path) and os.listdir(path.parent) == [path.name]


def test_a_file_system_that_is_really_full():
    script = """
import os, sys, briki
briki.save({"old": briki.ones(3)}, "weights")
try:
    briki.save({"new": briki.zeros(100_000)}, "weights")
except briki.errors.FileError as error:
    print(error, os.listdir(), list(briki.load("weights")))
briki.save({"new": briki.zeros(40_000)}, "weights")  # the failed save has given its room back
"""
    with scratch() as path:
        small_disk = [
            "unshare",
            "-rm",
            "sh",
            "-c",
            'mount -t tmpfs -o size=256k none "$0" && cd "$0" && "$@"',
            path.parent,
        ]
        if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], capture_output=True).returncode:
            tap.skip("this process may not mount a file system of its own")
        places = os.pathsep.join(map(os.path.abspath, sys.path))
        output = subprocess.check_output([*small_disk, "env", f"PYTHONPATH={places}", sys.executable, "-c", script])
    assert output == b"cannot save weights: No space left on device ['weights'] ['old']\n", output


@tap.each(LIMITS[1::2])
def test_a_death_at_byte(limit):
    with scratch() as path:
        briki.save({"old": briki.ones(3)}, path)
        script = LIMITED_SAVE.format(action="SIG_DFL", limit=limit, path=str(path))
        assert subprocess.run([sys.executable, "-c", script], check=False).returncode < 0
        assert is_untouched(path)


def is_whole(path):
    saved = briki.load(path)
    return bool((saved["values"] == saved["turn"]).all())


def test_a_reader_and_a_kill_during_saves():
    script = """
import itertools, sys, briki
for turn in itertools.count():
    briki.save({"values": briki.full((500_000,), turn), "turn": turn}, sys.argv[1])
    print(flush=True)
"""
    with scratch() as path, subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as saver:
        try:
            for _ in range(10):
                assert saver.stdout.readline() and is_whole(path)
            time.sleep(0.003)
        finally:
            saver.kill()
        saver.wait()
        assert is_whole(path)


def test_threads_save_to_one_path():
    with scratch() as path:
        states = [{"values": briki.full((100_000,), turn), "turn": turn} for turn in range(4)]
        with ThreadPoolExecutor(len(states)) as pool:
            list(pool.map(briki.save, states, [path] * len(states)))
        assert is_whole(path) and os.listdir(path.parent) == [path.name]


def test_links_and_permissions_are_kept():
    with scratch() as path:
        link = path.with_name("latest")
        link.symlink_to(path.name)
        briki.save(1, link)
        path.chmod(0o640)
        briki.save(2, link)
        assert link.is_symlink() and briki.load(path) == 2 and path.stat().st_mode & 0o777 == 0o640


def test_the_owner_is_kept():
    with scratch() as path:
        briki.save(1, path)
        try:
            os.chown(path, 1234, 5678)
        except OSError:
            tap.skip("only root may give a file away")
        path.chmod(0o660)
        briki.save(2, path)
        status = path.stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o777, briki.load(path)) == (1234, 5678, 0o660, 2)


def test_an_access_list_is_kept():
    # Linux's form of: the owner and the user 1234 may read and write, and nobody else.
    rows = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    name, allowed = (
        "system.posix_acl_access",
        struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in rows),
    )
    with scratch() as path:
        briki.save(1, path)
        try:
            os.setxattr(path, name, allowed)
        except OSError:
            tap.skip("the file system has no access lists")
        briki.save(2, path)
        assert os.getxattr(path, name) == allowed


def test_the_longest_name():
    with scratch("n" * 255) as path:
        briki.save(1, path)
        assert briki.load(path) == 1


def test_paths_that_cannot_be_replaced():
    with scratch() as path:
        with tap.raises(OSError, "No such file", str(path)):
            briki.save(1, path / "inside")
        with tap.raises(OSError, "folder"):
            briki.save(1, path.parent)
        os.mkfifo(path)
        with tap.raises(OSError, "not a regular file"):
            briki.save(1, path)
        assert path.is_fifo()
        path.unlink()
        path.symlink_to(path.name)
        with tap.raises(OSError, "symbolic links"):
            briki.save(1, path)


if __name__ == "__main__":
    tap.main()
