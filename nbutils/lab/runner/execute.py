"""Runs one task in a process of its own, and cleans up however that ends."""

import json
import queue
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import IO, Any

import nbformat
from tqdm import tqdm

from nbutils._core.progress import HEADLESS_VARIABLE
from nbutils.lab.folders import OUTPUT_VARIABLE
from nbutils.lab.runner.kernel import MARK_VARIABLE, kernel_environment, kill_marked
from nbutils.lab.runner.plan import Task


def execute(task: Task, root: Path, timeout: float) -> None:
    """Run `task` into its folder below `root`, and fill in its status. Ctrl-C is recorded, then raised."""
    folder = (root / task.folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{task.notebook.name}.ipynb"
    mark, start = uuid.uuid4().hex, time.monotonic()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        (folder / "kernel.log").open("wb") as log,
    ):
        # A copy, in one encoding, and safe from edits made while the run goes on.
        source, request = Path(scratch, "source.ipynb"), Path(scratch, "request.json")
        source.write_text(task.notebook.path.read_text(encoding="utf-8-sig"), encoding="utf-8")
        request.write_text(json.dumps({"source": str(source), "target": str(target), "values": task.values}))
        variables = {
            MARK_VARIABLE: mark,
            OUTPUT_VARIABLE: str(folder),
            HEADLESS_VARIABLE: "1",
            "TMPDIR": scratch,
        }
        process = subprocess.Popen(
            [sys.executable, "-m", "nbutils.lab.runner.executor", str(request)],
            stdin=subprocess.PIPE,  # closes if this process dies, which ends the other
            stdout=subprocess.PIPE,
            stderr=log,
            env=kernel_environment(Path(scratch)) | variables,
            start_new_session=True,
        )
        try:
            _follow(task, process, start + timeout)
        except queue.Empty:
            task.status, task.message = "timed out", f"Stopped after {timeout:g} s; --timeout allows longer."
        except KeyboardInterrupt:
            task.status, task.message = "interrupted", "Stopped on request."
            raise
        finally:
            process.kill()
            process.wait()
            kill_marked(mark)
            assert process.stdin is not None
            process.stdin.close()
            task.seconds = time.monotonic() - start
    if task.status == "ok" and (error := _swallowed_error(nbformat.read(target, as_version=4))):
        task.status, task.message = "failed", f"In a widget callback: {error['ename']}: {error['evalue']}"


def _follow(task: Task, process: subprocess.Popen[bytes], deadline: float) -> None:
    events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def listen(stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if line.startswith(b"{") and line.endswith(b"}\n"):
                    events.put(json.loads(line))
        events.put({"status": "failed", "message": "papermill stopped unexpectedly; see kernel.log."})

    threading.Thread(target=listen, args=(process.stdout,), daemon=True).start()
    with tqdm(desc=task.label, unit="cell", leave=False, disable=None) as bar:
        while "status" not in (event := events.get(timeout=max(0.0, deadline - time.monotonic()))):
            bar.total = event["cells"]
            bar.update(event["cell"] - bar.n)
    task.status, task.message = event["status"], event["message"]


def _swallowed_error(notebook: Any) -> dict[str, Any] | None:
    """`interact`, `Output` and buttons display an exception and carry on, so papermill reports success."""
    saved = notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {})
    holders = [widget["state"] for widget in saved.get("state", {}).values()]
    holders += [cell for cell in notebook.cells if "raises-exception" not in cell.metadata.get("tags", [])]
    outputs = (output for holder in holders for output in holder.get("outputs", []))
    return next((output for output in outputs if output["output_type"] == "error"), None)
