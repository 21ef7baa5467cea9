"""Makes Jupyter use this interpreter, and finds every process that a run has started."""

import contextlib
import json
import os
import sys
from pathlib import Path

import psutil

# Inherited by every descendant, even one orphaned by a killed kernel.
MARK_VARIABLE = "NBUTILS_RUN_ID"


def kernel_environment(scratch: Path) -> dict[str, str]:
    """Return an environment in which the `python3` kernel is this interpreter, not the user's own."""
    folder = scratch / "kernels" / "python3"
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "Python 3 (ipykernel)", "language": "python"}
    (folder / "kernel.json").write_text(json.dumps(spec))
    environment = dict(os.environ)
    for name, first in (("JUPYTER_PATH", scratch), ("PATH", Path(sys.executable).parent)):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    return environment


def kill_marked(mark: str) -> None:
    """Kill each other process whose environment carries `mark`."""
    for _ in range(10):  # one may fork while the others are killed
        marked = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(MARK_VARIABLE) == mark and process.pid != os.getpid()
        ]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(marked, timeout=0.2)
