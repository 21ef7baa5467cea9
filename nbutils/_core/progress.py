"""Progress bars, shown only where a person is watching."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

HEADLESS_VARIABLE = "NBUTILS_HEADLESS"


def someone_is_watching() -> bool:
    if os.environ.get(HEADLESS_VARIABLE):
        return False
    ipython = sys.modules.get("IPython")
    kernel = getattr(ipython.get_ipython(), "kernel", None) if ipython else None
    if kernel is not None:
        # JupyterLab lets a cell ask for input; papermill and nbconvert do not.
        return bool(getattr(kernel, "_allow_stdin", False))
    return sys.stderr is not None and sys.stderr.isatty()


def with_progress(items: Iterable[T], progress: bool | None, label: str) -> Iterable[T]:
    """Wrap `items` in a bar if `progress` is true, or if it is None and someone is watching."""
    if progress is False or (progress is None and not someone_is_watching()):
        return items
    from tqdm.auto import tqdm

    return tqdm(items, desc=label, leave=False, delay=0 if progress else 1)
