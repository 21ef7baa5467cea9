import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys

import pytest
from support import eventually

pytestmark = pytest.mark.notebook

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def unavailable(reason):
    (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)(reason)


@contextlib.contextmanager
def browser_page():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        unavailable("there is no Chromium on the PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable('Playwright is not installed: pip install -e ".[browser]"')
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@contextlib.contextmanager
def jupyterlab(folder):
    """Yield a function from a notebook's name to its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    options = [f"--port={port}", "--no-browser", "--allow-root", f"--IdentityProvider.token={token}"]
    options += ["--LabApp.news_url=None", "--LabApp.expose_app_in_browser=True"]
    private = {f"JUPYTER{name}_DIR": str(folder / name) for name in ("_CONFIG", "_RUNTIME", "LAB_WORKSPACES")}
    command = [sys.executable, "-m", "nbutils", "lab", "--dir", folder / "notebooks", *options]
    with subprocess.Popen(command, env={**os.environ, **private}) as server:

        def is_listening():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(is_listening)
            yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}.ipynb?token={token}&reset"
        finally:
            server.terminate()


def run_all_cells(page, address):
    page.goto(address)
    panel = "window.jupyterapp?.shell.currentWidget"
    page.wait_for_function(f"{panel}?.sessionContext?.session?.kernel?.status === 'idle'")
    # Draw every cell, and not only those in view.
    notebook = page.evaluate_handle(f"{panel}.content")
    notebook.evaluate("book => { book.notebookConfig = {...book.notebookConfig, windowingMode: 'none'} }")
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")


def figure_below(control):
    return control.locator("xpath=ancestor::div[contains(@class, 'jp-Cell-outputArea')]").locator("img")


def test_moving_a_slider_redraws_the_figure(tmp_path):
    with browser_page() as page, jupyterlab(tmp_path) as address_of:
        run_all_cells(page, address_of("02_runaway_histogram"))
        slider = page.locator(".widget-slider", has_text="spread")
        before = figure_below(slider).get_attribute("src")
        slider.locator(".noUi-base").click()

        def has_changed():
            return figure_below(slider).get_attribute("src") != before

        eventually(has_changed)
        assert figure_below(slider).evaluate("image => image.decode().then(() => image.naturalWidth)") > 500
        assert page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0
