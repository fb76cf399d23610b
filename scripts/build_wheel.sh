#!/usr/bin/env bash
# Builds the one CPU wheel that serves Python 3.12 and later on any Linux with glibc 2.17 or later,
# and checks both claims. The compiler, the old C library and Python 3.12 come from conda-forge.
# Usage: scripts/build_wheel.sh BUILD_DIRECTORY DIST
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
build=$(realpath --canonicalize-missing "${1:?name a build directory}")
dist=${2:?name the folder for the wheel}
machine=$(uname --machine)
platform=linux-${machine/x86_64/64}
tools=$build/tools
export PATH=$tools/bin:$PATH

if [[ ! -x $tools/bin/abi3audit ]]; then
  micromamba create --quiet --yes --prefix "$tools" --channel conda-forge \
    python=3.12 pip "gxx_impl_$platform=12" "sysroot_$platform=2.17"
  python -m pip install --quiet --root-user-action ignore abi3audit auditwheel patchelf wheel
fi

# Old systems lack the C++20 runtime, so the extension carries its own and exports none of it.
echo '{ global: PyInit_*; local: *; };' > "$build/exports"
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
CXX=$machine-conda-linux-gnu-g++ LDFLAGS="-static-libstdc++ -Wl,--version-script=$build/exports" \
  python -m pip wheel --quiet --no-deps --wheel-dir "$work" \
  --config-settings build-dir="$build/objects" \
  --config-settings cmake.define.ATTENTION_GRID_CUDA=OFF "$root"

# conda-forge's compiler writes its own folder into the search path for libraries.
wheel unpack --dest "$work/files" "$work"/*.whl
patchelf --remove-rpath "$work"/files/*/AttentionGrid/_native.abi3.so
wheel pack --dest-dir "$work" "$work"/files/*

abi3audit --strict --summary "$work"/*.whl
rm -f "$dist"/attentiongrid-*manylinux*.whl
auditwheel repair --plat "manylinux_2_17_$machine" --wheel-dir "$dist" "$work"/*.whl
