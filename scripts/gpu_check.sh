#!/usr/bin/env bash
# Builds and checks the project on a machine with a GPU. Fetches nothing: it needs nvcc, CMake,
# Ninja and GoogleTest (found through CMAKE_PREFIX_PATH), and a Python with the `dev` extra's
# packages and pytest-xdist.
#
#   scripts/gpu_check.sh [build] [cpp] [python] [sanitize] [bench]     all of them by default
#
# BUILD names the build folder, which also gets a log of each stage. BENCH_ARGS replaces `--quick`.
set -euo pipefail
cd "$(dirname "$0")/.."

build=${BUILD:-build/gpu}
python=$(command -v "${PYTHON:-python3}")
workers=4 # Processes take turns on a GPU, so more of them gain nothing.
gpu_tests=$build/tests/cuda/cuda_gpu_tests
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

stage_build() {
  cmake -S . -B "$build" -G Ninja -DATTENTION_GRID_CUDA=ON -DATTENTION_GRID_TESTS=ON \
    -DATTENTION_GRID_PYTHON=ON -DATTENTION_GRID_PYTHON_IN_PLACE=ON -DPython_EXECUTABLE="$python" &&
    timeout 600 cmake --build "$build" --target _native attention_grid_tests cuda_gpu_tests
}

# The same suite on each of the CPU's instruction sets, then on both families of CUDA kernels.
stage_cpp() {
  timeout 120 "$build/tests/cpp/attention_grid_tests" --gtest_brief=1 &&
    seq 0 $((workers - 1)) | xargs -P $workers -I '{}' timeout 180 \
      env GTEST_TOTAL_SHARDS=$workers 'GTEST_SHARD_INDEX={}' "$gpu_tests" --gtest_brief=1
}

stage_python() {
  OMP_NUM_THREADS=2 timeout 300 "$python" -m pytest --device cuda --numprocesses $workers --quiet
}

stage_sanitize() {
  local tool
  for tool in memcheck racecheck synccheck; do
    timeout 120 compute-sanitizer --tool $tool --error-exitcode 1 \
      "$gpu_tests" --gtest_brief=1 --gtest_filter='Cuda/*:Hopper/*' || return
  done
}

stage_bench() {
  # shellcheck disable=SC2086 # The variable holds several arguments.
  timeout 400 "$python" -m AttentionGrid bench --device cuda ${BENCH_ARGS:---quick}
}

(($#)) || set -- build cpp python sanitize bench
for stage in "$@"; do
  if ! declare -F "stage_$stage" > /dev/null; then
    echo "gpu_check.sh: no stage '$stage'; there are build, cpp, python, sanitize and bench" >&2
    exit 2
  fi
done

mkdir -p "$build"
status=0
summary=()
for stage in "$@"; do
  echo "== $stage"
  SECONDS=0
  outcome=ok
  "stage_$stage" 2>&1 | tee "$build/$stage.log" || { outcome=FAILED && status=1; }
  summary+=("$stage: $outcome after $SECONDS s")
  [[ $stage != build || $outcome == ok ]] || break
done
printf '%s\n' "${summary[@]}"
exit $status
