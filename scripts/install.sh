#!/usr/bin/env bash
# Creates .venv with the locked versions, and builds the C++ kernels into it.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "Shoal needs Python 3.11 or newer. Name one, as in: make install PYTHON=python3.12" >&2
  exit 1
fi
[[ -x .venv/bin/pip ]] || "$python" -m venv .venv
install() { .venv/bin/pip install --quiet --disable-pip-version-check "$@"; }

echo "Installing into .venv. The first time, this takes a few minutes." >&2

# On Linux, PyPI's torch is the CUDA build, and several gigabytes. Without a GPU, look for the CPU
# build: first wherever pip already looks, then on PyTorch's own index.
if [[ $(uname) == Linux ]] && ! nvidia-smi >/dev/null 2>&1; then
  cpu_torch="$(grep -o '^torch==[0-9.]*' requirements.lock)+cpu"
  install --no-deps "$cpu_torch" 2>/dev/null ||
    install --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu "$cpu_torch" ||
    echo "Found no CPU build of torch, so taking the default one." >&2
fi

# As constraints, the pins install only what this platform and this build of torch need.
install --constraint requirements.lock --editable '.[dev]'
.venv/bin/python -m compileall -q shoal # as pip does for others; every actor imports it

.venv/bin/python -c 'import shoal.kernels.cpu._native' 2>/dev/null ||
  echo "The C++ kernels didn't build, so Shoal will be slow. See docs/install.md." >&2
