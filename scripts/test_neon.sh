#!/usr/bin/env bash
# Cross-builds the C++ tests for aarch64 and runs them under qemu-user.
# Usage: scripts/test_neon.sh BUILD_DIRECTORY [CTEST_ARGUMENT...]
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
build=$(realpath --canonicalize-missing "${1:?name a build directory}")
shift
cross=(--log-level=WARNING --toolchain "$root/scripts/aarch64.cmake" -DCMAKE_BUILD_TYPE=Release)

# Debian's GoogleTest libraries are for the host alone, but it ships their sources.
cmake -S /usr/src/googletest -B "$build/googletest" "${cross[@]}" \
  -DCMAKE_INSTALL_PREFIX="$build/prefix" -DCMAKE_INSTALL_MESSAGE=NEVER
cmake --build "$build/googletest" --target install

cmake -S "$root" -B "$build/tests" "${cross[@]}" -DCMAKE_PREFIX_PATH="$build/prefix" \
  -DATTENTION_GRID_TESTS=ON -DATTENTION_GRID_CUDA=OFF
cmake --build "$build/tests"

# qemu-user itself aborts when a child that was forked from several threads starts one.
ctest=(ctest --test-dir "$build/tests" --output-on-failure --no-tests=error --label-exclude slow
  --exclude-regex WorksInAForkedChild "$@")

# A plain Armv8.0 core proves that no later extension is needed, or chosen where it is absent.
QEMU_CPU=cortex-a72 "${ctest[@]}"
# Authenticating pointers would make the emulation many times slower.
QEMU_CPU=max,pauth=off ATTENTIONGRID_ISA=neon_bf16 "${ctest[@]}"
