#!/bin/sh
# Sets up .venv and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv || python -m venv .venv
python=.venv/bin/python
[ -e "$python" ] || python=.venv/Scripts/python.exe # in Git Bash on Windows
"$python" -c "import torch" 2>/dev/null || "$python" -m pip install --quiet torch==2.13.0
"$python" -m pip install --quiet --editable ".[dev]"
[ -d .venv/nvrtc ] || "$python" -m pip install --quiet --no-deps --target .venv/nvrtc --requirement tests/nvrtc.txt
unset PYTHONDONTWRITEBYTECODE # the tests start many Pythons, and each would compile ComfyUI and the pack again
exec "$(dirname "$python")/pytest" --numprocesses 3 --dist loadgroup "$@"
