"""The caller's side of the fork servers: one serves one job at a time, and idle ones are reused."""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator

import psutil

from nbutils.memory._sandbox.job import Job

FORKING = sys.platform == "linux"

_BOOT = (
    "import json, sys; path, *args = json.loads(sys.argv[1]); sys.path[:] = path; "
    "from nbutils.memory._sandbox.server import serve; serve(*args)"
)
# A first start compiles the kernels, perhaps from a slow network drive.
_START_SECONDS = 600


class Server:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOT, json.dumps([list(map(str, sys.path)), os.getpid(), FORKING])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        self._replies: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="nbutils-sandbox", daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.strip().lstrip(b"-").isdigit():  # an import may print
                    self._replies.put(int(line))
        self._process.wait()
        self._replies.put(None)

    def submit(self, job: Job) -> int | None:
        """Start a worker and return its process id, or None if this server has ended."""
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(json.dumps(str(job.folder)).encode() + b"\n")
            return self._replies.get(timeout=_START_SECONDS)
        except (OSError, queue.Empty):
            return None

    def exit_code(self, wait: float | None) -> int | None:
        """Return the worker's exit code, or None if it still runs after `wait` seconds."""
        try:
            code = self._replies.get(timeout=wait)
        except queue.Empty:
            return None
        return self._process.returncode if code is None else code

    def close(self) -> str:
        """End the server and all that it started, and return what it printed."""
        if self._process.poll() is None:
            kill_tree(self._process.pid)
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        with self._log as log:
            log.seek(0)
            return log.read().decode(errors="replace")


_idle: list[Server] = []


@atexit.register
def close_idle_servers() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start_server_early() -> None:
    """Let a server load in the background, so that the first job waits less."""
    if FORKING and not _idle:
        _idle.append(Server())


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def launch(job: Job) -> Iterator[tuple[Server, int]]:
    """Yield a server and the id of its worker. The block must collect the exit code, or raise."""
    while True:
        try:
            server, fresh = _idle.pop(), False
        except IndexError:
            server, fresh = Server(), True
        try:
            pid = server.submit(job)
            if pid is not None:
                yield server, pid
        except BaseException:
            server.close()
            raise
        if pid is not None and FORKING:
            _idle.append(server)
            return
        output = server.close()
        if pid is not None:
            return
        if fresh:  # a reused one has merely timed out
            raise RuntimeError(f"the sandbox process did not start:\n{output[-2000:]}")
