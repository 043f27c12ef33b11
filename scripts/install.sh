#!/usr/bin/env bash
# Creates .venv with the locked versions, and builds the C++ kernels into it.
#   --release FOLDER   installs there instead: not editable, without the tests' packages, and
#                      failing where it would otherwise fall back
#   TORCH=cpu|cuda     chooses torch's build. By default it goes by this machine
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv package=(--editable '.[dev]') is_release=false
if [[ ${1-} == --release ]]; then
  venv=${2:?--release needs a folder} package=(.) is_release=true
fi

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "Shoal needs Python 3.11 or newer. Name one, as in: make install PYTHON=python3.12" >&2
  exit 1
fi
[[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
install() { "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"; }
fall_back() { echo "$1" >&2 && ! $is_release; }

echo "Installing into $venv. The first time, this takes a few minutes." >&2

# On Linux, PyPI's torch is the CUDA build, and several gigabytes. Without a GPU, look for the CPU
# build: first wherever pip already looks, then on PyTorch's own index.
torch=${TORCH:-$(nvidia-smi &>/dev/null && echo cuda || echo cpu)}
if [[ $(uname) == Linux && $torch == cpu ]]; then
  cpu_torch="$(grep -o '^torch==[0-9.]*' requirements.lock)+cpu"
  install --no-deps "$cpu_torch" 2>/dev/null ||
    install --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu "$cpu_torch" ||
    fall_back "Found no CPU build of torch. The default one is several gigabytes."
fi

# As constraints, the pins install only what this platform and this build of torch need.
install --constraint requirements.lock "${package[@]}"
$is_release || "$venv/bin/python" -m compileall -q shoal # as pip does; every actor imports it

"$venv/bin/python" -P -c 'import shoal.kernels.cpu._native' 2>/dev/null ||
  fall_back "The C++ kernels didn't build, so Shoal would be slow. See docs/install.md."
