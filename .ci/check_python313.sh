#!/usr/bin/env bash
# The debugger's tests on Python 3.13, whose pdb differs from 3.11's.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# From conda-forge, since PyPI's torch for Linux is a CUDA build of several GB.
micromamba create --quiet --yes --prefix "$scratch/env" --channel conda-forge python=3.13 pytorch-cpu=2.14.1 pip
"$scratch/env/bin/python" -m pip install --quiet --editable . pytest pytest-timeout pytest-xdist hypothesis pexpect tqdm
"$scratch/env/bin/python" -m pytest tests/debugger
