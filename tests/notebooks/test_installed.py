"""The package as a user gets it: in a new environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.notebook, pytest.mark.linux]


def call(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))
    }
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_run_and_lab(tmp_path, source):
    clone, home, python = tmp_path / "clone", tmp_path / "home", tmp_path / "env" / "bin" / "python"
    home.mkdir()
    for name in ("nbutils", "notebooks"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    # Borrow the dependencies, which saves gigabytes. Their folder's link to the checkout is not followed.
    venv.create(tmp_path / "env", symlinks=True)
    (site_packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "env" / "share").symlink_to(Path(sys.prefix, "share"))

    if source == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=clone)
        (requirement,) = clone.glob("dist/*.whl")
    else:
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            call("git", *arguments, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *offline, requirement, cwd=home)
    shutil.rmtree(clone)
    assert str(site_packages) in call(python, "-c", "import nbutils; print(nbutils.__file__)", cwd=home)

    command = python.with_name("nbutils")
    assert "1 of 1 ran to the end" in call(command, "run", "00", "--quick", cwd=home)
    assert list(home.glob("outputs/runs/*/00_start_here/memory.png"))

    call(command, "lab", "--version", cwd=home)
    copies = sorted((home / "oom-notebooks").glob("*.ipynb"))
    assert [path.name for path in copies] == sorted(
        path.name for path in (ROOT / "notebooks").glob("*.ipynb")
    )
    copies[0].write_text("edited")
    call(command, "lab", "--version", cwd=home)
    assert copies[0].read_text() == "edited"
