#!/usr/bin/env bash
# Installs the package in every way that users do, each in a new environment outside the checkout,
# and runs the quick benchmark there. It needs about 8 GB of temporary space.
# Usage: scripts/test_install.sh PYTHON DIST WAYS [BENCHMARK OPTIONS], where DIST holds one wheel and
# one sdist, and WAYS lists some of: wheel oldest-torch sdist git.
set -euo pipefail

python=${1:?name a Python}
dist=$(realpath "${2:?name the folder of the wheel and the sdist}")
ways=${3:?name the ways to install}
bench_options=("${@:4}")
root=$(realpath "$(dirname "$0")/..")
oldest_torch=$(grep --only-matching --perl-regexp '"torch>=\K[0-9.]+' "$root/pyproject.toml")
wheel=$(echo "$dist"/*.whl)

# Those that lean on PyTorch's internals, and one for each kind of op.
tests=(test_{aft_layers,cache,errors,faults,framework,layers,merge,process,ring,ring_faults}.py
  test_{blockwise,loss,rotary,sdpa,transforms}.py)

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch CCACHE_NOHASHDIR=1 # The builds can share a ccache.

install() { env/bin/pip install --quiet --no-compile "$@"; }

start() {
  rm -rf env
  "$python" -m venv env
  install "$@"
  env/bin/pip check
  env/bin/attentiongrid info
  env/bin/attentiongrid bench --quick "${bench_options[@]}"
}

check_wheel_contents() {
  diff <(git -C "$root/python" ls-files | sort) \
    <(unzip -Z1 "$wheel" | grep --invert-match -E '\.dist-info/|/$|^AttentionGrid/_native\..*\.so$' | sort)
}

for way in $ways; do
  echo "== $way"
  case $way in
    wheel)
      check_wheel_contents
      start "$wheel"
      ;;
    oldest-torch)
      start "$wheel" "torch==$oldest_torch.*"
      install pytest hypothesis
      env/bin/pytest --quiet -p no:cacheprovider "${tests[@]/#/$root/tests/python/}"
      ;;
    sdist) start "$dist"/*.tar.gz ;;
    git)
      start "AttentionGrid[jax] @ git+file://localhost$root"
      env/bin/python -c 'import sys, jax, AttentionGrid.jax as ag
x = jax.numpy.ones((1, 2, 8, 4))
assert jax.jit(jax.grad(lambda v: ag.attention(x, x, v).sum()))(x).mean() == 1
assert "torch" not in sys.modules'
      ;;
    *) echo "test_install.sh: got $way; expected wheel, oldest-torch, sdist or git" >&2 && exit 2 ;;
  esac
done
echo "Installed and ran: $ways"
