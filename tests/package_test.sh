#!/usr/bin/env bash
# Installs the build, then builds and runs the example against the installed package alone.
#   package_test.sh SOURCE_FOLDER BUILD_FOLDER
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cmake --install "$2" --prefix "$scratch/prefix"
cmake -S "$1/examples" -B "$scratch/build" -DCMAKE_PREFIX_PATH="$scratch/prefix"
cmake --build "$scratch/build" --target one_layer
"$scratch/prefix/bin/hostmoe" info

# silu(1) * 1, summed over 32 columns of 1/64.
[[ $("$scratch/build/one_layer") == "output[0] = 0.365529" ]]

library=$(find "$scratch/prefix" -name libhostmoe.so)
symbols=$(nm --dynamic --demangle --defined-only "$library")
# The public headers declare these two, for their templates.
shopt -s extglob
if grep -E 'hostmoe::[a-z_]+::' <<<"${symbols//hostmoe::detail::@(TaskHandle|Callable)/}"; then
  echo "the shared library exports the internal symbols above" >&2
  exit 1
fi
