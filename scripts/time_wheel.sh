#!/usr/bin/env bash
# Times a wheel build from nothing, with two jobs and no compiler cache, against its target.
# Usage: scripts/time_wheel.sh PYTHON OFF|ON, where the last word says whether to build for CUDA.
set -euo pipefail

python=${1:?name a Python that has the build requirements}
cuda=${2:?say OFF or ON for CUDA}
case $cuda in
  OFF) target=180 ;;
  ON) target=720 ;;
  *) echo "time_wheel.sh: CUDA is $cuda; expected OFF or ON" >&2 && exit 2 ;;
esac

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT

SECONDS=0
CCACHE_DISABLE=1 CMAKE_BUILD_PARALLEL_LEVEL=2 CUDAARCHS=${CUDAARCHS:-80;90a} \
  "$python" -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$scratch" \
  --config-settings build-dir="$scratch/build" \
  --config-settings cmake.define.ATTENTION_GRID_CUDA="$cuda" "$(realpath "$(dirname "$0")/..")"
seconds=$SECONDS

verdict=$( ((seconds <= target)) && echo met || echo missed)
size=$(du --human-readable "$scratch"/*.whl | cut --fields 1)
echo "Wheel with CUDA $cuda: $size in $seconds s with 2 jobs; target $target s: $verdict"
