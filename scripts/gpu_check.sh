#!/usr/bin/env bash
# Builds and checks the project on a machine with a GPU. Fetches nothing: it needs nvcc,
# compute-sanitizer, CMake, Ninja, and a Python with the `dev` extra's packages and pytest-xdist.
#
#   scripts/gpu_check.sh [build] [python] [sanitize] [bench] [cpp]     all but cpp by default
#
# The stages share MINUTES minutes (10). BUILD names the build folder, which also gets a log of each
# stage. BENCH_ARGS replaces the benchmark's arguments. cpp needs GoogleTest: installed, or as
# sources in the folder that GOOGLETEST names.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$(realpath --canonicalize-missing "${BUILD:-build/gpu}")
python=$(command -v "${PYTHON:-python3}")
workers=$(($(nproc) > 16 ? 8 : ($(nproc) + 1) / 2)) # Each holds a CUDA context of its own.
deadline=$((${MINUTES:-10} * 60 - 20))
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false # JAX would take three quarters of the GPU's memory.

configure() {
  cmake -S . -B "$build" -G Ninja -DATTENTION_GRID_CUDA=ON -DATTENTION_GRID_PYTHON=ON \
    -DATTENTION_GRID_PYTHON_IN_PLACE=ON -DPython_EXECUTABLE="$python" "$@"
}

# Interrupts a command at the stage's end, so that it can still report what it has found.
in_time() {
  timeout --verbose --signal INT --kill-after 10 $((stage_end > SECONDS ? stage_end - SECONDS : 1)) "$@"
}

# Waits for every job that was started in the background, and fails if any did.
wait_for() {
  local job status=0
  for job in "$@"; do wait "$job" || status=1; done
  return $status
}

stage_build() {
  configure -DATTENTION_GRID_TESTS=OFF && in_time cmake --build "$build" --target _native
}

stage_python() {
  OMP_NUM_THREADS=2 in_time "$python" -m pytest --device cuda --numprocesses $workers --quiet
}

# Without PyTorch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
stage_sanitize() {
  local tool jobs=()
  for tool in memcheck racecheck synccheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 in_time compute-sanitizer --tool $tool --error-exitcode 1 \
      --kernel-name kns=attention_grid --report-api-errors no "$python" -m pytest --device cuda \
      --quiet tests/python/test_devices.py -k test_trains_as_on_the_cpu 2>&1 | sed "s/^/$tool: /" &
    jobs+=($!)
  done
  wait_for "${jobs[@]}"
}

stage_bench() {
  # shellcheck disable=SC2086 # The variable holds several arguments.
  in_time "$python" -m AttentionGrid bench --device cuda ${BENCH_ARGS:---quick}
}

# The C++ suite, on both families of attention kernels.
stage_cpp() {
  local shard jobs=()
  if [[ -n ${GOOGLETEST:-} ]]; then
    cmake -S "$GOOGLETEST" -B "$build/googletest" -G Ninja -DCMAKE_INSTALL_PREFIX="$build/prefix" &&
      cmake --build "$build/googletest" --target install > /dev/null || return
    export CMAKE_PREFIX_PATH=$build/prefix
  fi
  configure -DATTENTION_GRID_TESTS=ON && in_time cmake --build "$build" --target cuda_gpu_tests ||
    return
  for ((shard = 0; shard < workers; ++shard)); do
    GTEST_TOTAL_SHARDS=$workers GTEST_SHARD_INDEX=$shard \
      in_time "$build/tests/cuda/cuda_gpu_tests" --gtest_brief=1 &
    jobs+=($!)
  done
  wait_for "${jobs[@]}"
}

(($#)) || set -- build python sanitize bench
for stage in "$@"; do
  if ! declare -F "stage_$stage" > /dev/null; then
    echo "gpu_check.sh: no stage '$stage'; there are build, python, sanitize, bench and cpp" >&2
    exit 2
  fi
done

mkdir -p "$build"
status=0
summary=()
stages_left=$#
for stage in "$@"; do
  echo "== $stage"
  start=$SECONDS
  stage_end=$((deadline - 90 * --stages_left)) # Leaves each later stage a minute and a half.
  outcome=ok
  "stage_$stage" 2>&1 | tee "$build/$stage.log" || { outcome=FAILED && status=1; }
  summary+=("$stage: $outcome after $((SECONDS - start)) s")
  [[ $stage != build || $outcome == ok ]] || break
done
printf '%s\n' "${summary[@]}"
exit $status
