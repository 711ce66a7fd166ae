#!/bin/sh
# Sets up .venv and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
.venv/bin/python -c "import torch" 2>/dev/null || .venv/bin/pip install --quiet torch==2.13.0
.venv/bin/pip install --quiet --editable ".[dev]"
unset PYTHONDONTWRITEBYTECODE # the tests start many Pythons, and each would compile ComfyUI and the pack again
exec .venv/bin/pytest --numprocesses 2 --dist loadgroup "$@"
