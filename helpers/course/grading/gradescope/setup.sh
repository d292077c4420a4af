#!/usr/bin/env bash
# Gradescope runs this script as root, once, when it builds the autograder's image on Ubuntu.
set -euo pipefail
umask 022  # The user who runs students' code must be able to read what is installed.

source=/autograder/source
prefix=/opt/decodelab
torch_index=${DECODELAB_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}

export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install -y --no-install-recommends ca-certificates python3-venv

# Ubuntu 22.04 has Python 3.10, and Gradescope's own harness needs it. So uv puts Python 3.11 beside it.
python3 -m venv "$prefix/uv"
"$prefix/uv/bin/python" -m pip install --no-cache-dir uv==0.13.15
UV_PYTHON_INSTALL_DIR="$prefix/python" "$prefix/uv/bin/uv" venv --no-cache --managed-python --python 3.11 "$prefix/venv"
"$prefix/venv/bin/python" -m ensurepip

pip_install() {
    "$prefix/venv/bin/python" -m pip install --no-cache-dir --constraint "$source/course/constraints.txt" "$@"
}
if ! pip_install --no-deps --index-url "$torch_index" torch; then
    echo "PyTorch's CPU build is not at $torch_index. Installing PyPI's build, which is several GB larger." >&2
fi
pip_install "$source/course"
# No points depend on Triton, which takes 700 MB.
"$prefix/venv/bin/python" -m pip uninstall --yes triton

useradd --system --no-create-home --shell /usr/sbin/nologin decodelab

# Fail the build now, and not at the first submission, unless the lesson's solution earns full marks.
bash "$source/run_autograder" --self-test
