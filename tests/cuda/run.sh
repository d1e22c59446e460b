#!/usr/bin/env bash
# Tests the CUDA and HIP backend without a GPU. It needs x86-64 Linux and g++; docs/cuda.md has the rest.
#
#   bash tests/cuda/run.sh PYTHON [PYTEST_ARGUMENT...]      PYTHON has llmsrv and its `test` extra
set -euo pipefail
python=${1:?give the python of a venv that has llmsrv, such as .venv/bin/python}
shift
[[ $python == */* && $python != /* ]] && python=$PWD/$python
cd "$(dirname "$0")/../.."

hip=(clang-15 libamdhip64-dev rocm-device-libs)
if [[ $(dpkg-query -Wf '${db:Status-Status}\n' "${hip[@]}" 2>&1 | sort -u) != installed ]]; then
  echo "The HIP compiler is missing. On Debian 12: apt install --no-install-recommends ${hip[*]}" >&2
  exit 1
fi

# Beside the venv and not in it, where every later start of llmsrv would import CuPy.
tools=$PWD/build/cuda-tools
packages=(cupy-cuda13x==14.2.0 cuda-pathfinder==1.10.2 nvidia-cuda-nvrtc==13.5.79 nvidia-cuda-runtime==13.5.76
  pytest-xdist==3.9.0 execnet==2.1.2)
wanted="$("$python" --version) ${packages[*]}"
if [[ ! -f $tools/ready || $(<"$tools/ready") != "$wanted" ]]; then
  rm -rf "$tools"
  "$python" -m venv --without-pip "$tools"
  "$python" -m pip --python "$tools/bin/python" install --quiet --disable-pip-version-check --no-compile --no-deps \
    "${packages[@]}"
  # The new venv sees everything in the first one.
  site='import sysconfig; print(sysconfig.get_path("purelib"))'
  echo "import site; site.addsitedir('$("$python" -c "$site")')" >"$("$tools/bin/python" -c "$site")/llmsrv.pth"
  echo "$wanted" >"$tools/ready"
fi

exec "$tools/bin/python" -m pytest -m cuda --numprocesses logical --maxprocesses 8 --dist worksteal "$@"
