#!/usr/bin/env bash
# Builds and checks the project on a machine with a GPU. Fetches nothing: it needs nvcc,
# compute-sanitizer, CMake, Ninja, and a Python with the `dev` extra's packages.
#
#   scripts/gpu_check.sh [build] [check] [python] [sanitize] [bench] [cpp]    all but cpp by default
#
# docs/cuda.md describes the stages, and the settings OUT, MODULE, BUILD, PYTHON, MINUTES,
# BENCH_ARGS and GOOGLETEST.
set -euo pipefail

refuse() {
  echo "gpu_check.sh: $1" >&2
  exit 2
}

out=${OUT:+$(realpath --canonicalize-missing "$OUT")}
module=${MODULE:+$(realpath --canonicalize-missing "$MODULE")}
cd "$(dirname "$0")/.."
build=$(realpath --canonicalize-missing "${BUILD:-build/gpu}")
out=${out:-$build}
python=$(command -v "${PYTHON:-python3}") || refuse "no program '${PYTHON:-python3}'; set PYTHON"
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

# Puts MODULE into a copy of the package, so that a module that was built in place stays.
use_module() {
  local copy loaded
  copy=$(mktemp --directory)
  # shellcheck disable=SC2064 # The name is local.
  trap "rm -r $(printf %q "$copy")" EXIT
  cp --recursive --dereference python/AttentionGrid "$copy"
  rm -f "$copy"/AttentionGrid/_native*.so
  cp "$module" "$copy/AttentionGrid/_native.so"
  export PYTHONPATH=$copy:$PYTHONPATH
  loaded=$("$python" -c 'from AttentionGrid import _native; print(_native.__file__)') ||
    refuse "$python cannot load MODULE, $module"
  [[ $loaded -ef $copy/AttentionGrid/_native.so ]] ||
    refuse "an editable install hides MODULE: $python loads $loaded"
}

stage_build() {
  configure -DATTENTION_GRID_TESTS=OFF && in_time cmake --build "$build" --target _native
}

stage_check() {
  in_time "$python" -m AttentionGrid info --json > "$out/info.json" &&
    in_time "$python" -m AttentionGrid check --device=cuda --json > "$out/check.json"
}

# pytest would take a separate word `cuda` for a path, and then not find the option's conftest.py.
stage_python() {
  OMP_NUM_THREADS=2 in_time "$python" -m pytest --device=cuda --numprocesses=$workers --quiet \
    --junitxml="$out/python.xml"
}

# Without PyTorch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
stage_sanitize() {
  local tool jobs=()
  for tool in memcheck racecheck synccheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 in_time compute-sanitizer --tool $tool --error-exitcode 1 \
      --kernel-name kns=attention_grid --report-api-errors no "$python" -m pytest --device=cuda \
      --quiet tests/python/test_devices.py -k test_trains_as_on_the_cpu 2>&1 | sed "s/^/$tool: /" &
    jobs+=($!)
  done
  wait_for "${jobs[@]}"
}

stage_bench() {
  # shellcheck disable=SC2086 # The variable holds several arguments.
  in_time "$python" -m AttentionGrid bench --device=cuda --json ${BENCH_ARGS:---quick} \
    > "$out/bench.json"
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

if (($# == 0)); then
  set -- check python sanitize bench
  [[ -n $module ]] || set -- build "$@"
fi
for stage in "$@"; do
  declare -F "stage_$stage" > /dev/null ||
    refuse "no stage '$stage'; there are build, check, python, sanitize, bench and cpp"
  [[ -z $module || $stage != build ]] || refuse "MODULE takes the place of the build stage"
done
if [[ -n $module ]]; then
  [[ -f $module ]] || refuse "MODULE must name a file, _native*.so; got $module"
  use_module
fi

mkdir -p "$out"
status=0
summary=()
stages_left=$#
for stage in "$@"; do
  echo "== $stage"
  start=$SECONDS
  # Each later stage is left a minute and a half, or an equal share if that is less. Nothing can
  # run without the build, which may take all the time.
  share=$(((deadline - start) / stages_left--))
  stage_end=$((deadline - (share < 90 ? share : 90) * stages_left))
  [[ $stage != build ]] || stage_end=$deadline
  outcome=ok
  "stage_$stage" 2>&1 | tee "$out/$stage.log" || { outcome=FAILED && status=1; }
  summary+=("$stage: $outcome after $((SECONDS - start)) s")
  [[ $stage != build || $outcome == ok ]] || break
done
printf '%s\n' "${summary[@]}" | tee "$out/summary.txt"
echo "The logs are in $out"
exit $status
