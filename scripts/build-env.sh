#!/bin/sh
# Builds or updates the environment in the folder given, and installs this checkout into it.
set -eu
case $1 in /*) prefix=$1 ;; *) prefix=$PWD/$1 ;; esac

tool=${ENV_TOOL:-}
# An environment that exists is updated by the kind of tool that made it.
[ ! -f "$prefix/pyvenv.cfg" ] || tool=venv
for candidate in micromamba mamba conda; do
    if [ -z "$tool" ] && command -v "$candidate" >/dev/null; then tool=$candidate; fi
done
tool=${tool:-venv}
echo "Building the environment in $1 with $tool. The first time takes a few minutes."

case $tool in
venv)
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "Python 3.11 or newer is needed: set PYTHON to one, or install micromamba." >&2
        exit 1
    fi
    "$python" -m venv "$prefix"
    "$prefix/bin/python" -m pip install --quiet "${TORCH:-torch}" --editable ".[dev]"
    exit
    ;;
micromamba)
    if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
    micromamba "$verb" --yes --quiet --prefix "$prefix" --file environment.yml
    ;;
mamba | conda)
    if [ -d "$prefix/conda-meta" ]; then verb=update; else verb=create; fi
    CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env "$verb" --quiet --prefix "$prefix" --file environment.yml
    ;;
*)
    echo "ENV_TOOL must be micromamba, mamba, conda or venv, not '$tool'." >&2
    exit 1
    ;;
esac
"$prefix/bin/python" -m pip install --quiet --no-deps --editable .
