"""Controls over a plain function that returns a figure or text."""

from collections.abc import Callable
from typing import Any

import ipywidgets
from IPython.display import Image, Pretty, display
from matplotlib.figure import Figure

from nbutils.lab.plots import as_png


def explore(function: Callable[..., Figure | str], /, **controls: ipywidgets.ValueWidget) -> None:
    """Show the controls, and below them `function` of their values, redrawn when one changes.

    The result is an ordinary output, so it is saved for readers who have no kernel. `interact` would hide
    it, and would swallow an exception that ought to fail a headless run.
    """

    def draw() -> Image | Pretty:
        result = function(**{name: control.value for name, control in controls.items()})
        return Pretty(result) if isinstance(result, str) else Image(as_png(result), alt=function.__doc__)

    def redraw(_change: Any) -> None:
        try:
            output.update(draw())
        except Exception as error:
            # JupyterLab sends a callback's traceback to a log that few people open.
            output.update(Pretty(f"{type(error).__name__}: {error}"))
            raise

    for name, control in controls.items():
        control.description = control.description or name.replace("_", " ")
        control.style.description_width = "initial"
        if control.has_trait("continuous_update"):
            control.continuous_update = False
    display(ipywidgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"}))
    output = display(draw(), display_id=True)
    for control in controls.values():
        control.observe(redraw, names="value")
