#!/usr/bin/env bash
# Installs the package in every way that users do, each in a new environment outside the checkout,
# and runs the quick benchmark there. It needs about 8 GB of temporary space.
# Usage: scripts/test_install.sh PYTHON DIST WAYS [BENCHMARK OPTIONS], where DIST holds the portable
# wheel and the sdist, and WAYS lists some of: wheel oldest-torch sdist git.
set -euo pipefail

python=${1:?name a Python}
dist=$(realpath "${2:?name the folder of the wheel and the sdist}")
ways=${3:?name the ways to install}
bench_options=("${@:4}")
root=$(realpath "$(dirname "$0")/..")
oldest_torch=$(grep --only-matching --perl-regexp '"torch>=\K[0-9.]+' "$root/pyproject.toml")
wheel=$(echo "$dist"/*manylinux*.whl)

# Those that lean on PyTorch's private names.
tests=(test_{blockwise,derivative_interfaces,enable,every_op,framework,process,ring_faults}.py
  test_{sdpa,swap,tensor_kinds,transforms}.py)

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch CCACHE_NOHASHDIR=1 # The builds can share a ccache.

use_python() { micromamba create --quiet --yes --prefix ./env --channel conda-forge "python=$1" pip; }
install() { env/bin/python -m pip install --quiet --root-user-action ignore --no-compile "$@"; }

install_and_run() {
  install "$@"
  env/bin/python -m pip check
  env/bin/attentiongrid info
  env/bin/attentiongrid bench --quick "${bench_options[@]}"
}

check_wheel_contents() {
  diff <(git -C "$root/python" ls-files | sort) \
    <(unzip -Z1 "$wheel" | grep --invert-match -E '\.dist-info/|/$|/_native\.abi3\.so$' | sort)
  unzip -q "$wheel" '*.so' -d unpacked
  if readelf --dynamic unpacked/*/*.so | grep -E 'RPATH|RUNPATH|libstdc'; then exit 1; fi
}

for way in $ways; do
  echo "== $way"
  rm -rf env
  case $way in
    wheel)
      check_wheel_contents
      use_python 3.15
      install_and_run "$wheel"
      ;;
    oldest-torch)
      use_python 3.12
      install_and_run "$wheel" "torch==$oldest_torch.*"
      install expecttest hypothesis jedi pytest
      # docs/swap.md has the limit of this release that the two tests would show.
      env/bin/pytest --quiet -p no:cacheprovider -k 'not (model_is_one_graph or break_in_a_module)' \
        "${tests[@]/#/$root/tests/python/}"
      ;;
    sdist)
      "$python" -m venv env
      install_and_run "$dist"/*.tar.gz
      ;;
    git)
      "$python" -m venv env
      install_and_run "AttentionGrid[jax] @ git+file://localhost$root"
      env/bin/python -c 'import sys, jax, AttentionGrid.jax as ag
x = jax.numpy.ones((1, 2, 8, 4))
assert jax.jit(jax.grad(lambda v: ag.attention(x, x, v).sum()))(x).mean() == 1
assert "torch" not in sys.modules'
      ;;
    *) echo "test_install.sh: got $way; expected wheel, oldest-torch, sdist or git" >&2 && exit 2 ;;
  esac
done
echo "Installed and ran: $ways"
