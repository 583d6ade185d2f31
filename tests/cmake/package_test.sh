#!/usr/bin/env bash
# Installs the build, then builds and runs the examples against the installed package alone.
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
readelf --dynamic "$library" | grep -F 'soname: [libhostmoe.so.0]'

# The kernels are installed once, and each user finds that copy before any other.
mkdir "$scratch/other" && cp "$library" "$scratch/other/libhostmoe.so.0"
for binary in "$scratch/prefix/bin/hostmoe" $(find "$scratch/prefix" -name libhostmoe-ggml.so); do
  LD_LIBRARY_PATH=$scratch/other ldd "$binary" | grep -F "libhostmoe.so.0 => $scratch/prefix/"
  if nm --demangle --defined-only "$binary" | grep -F 'hostmoe::kernels::built_tables'; then exit 1; fi
done
[[ $("$scratch/prefix/bin/hostmoe" exec printenv LD_PRELOAD) -ef ${library%/*}/libhostmoe-llama.so ]]

read -ra flags < <(PKG_CONFIG_PATH=$(dirname "$library")/pkgconfig pkg-config --cflags --libs hostmoe)
cc -std=c99 -Wall -Wextra -Wpedantic -Werror "$1/examples/one_layer.c" "${flags[@]}" -o "$scratch/from_c"
export LD_LIBRARY_PATH=${library%/*}
[[ $("$scratch/from_c") == "output[0] = 0.365529" ]]
[[ $("$scratch/from_c" "$scratch/missing.gguf" 2>&1) == *missing.gguf* ]]

# Every exported symbol but the private ones is a promise, and one that goes breaks programs.
nm --dynamic --demangle --defined-only --with-symbol-versions "$library" | grep -v HOSTMOE_PRIVATE_ | cut -d ' ' -f 3- |
  sed -E 's/\[abi:cxx11\]//; s/\(.*@@/@@/' | LC_ALL=C sort -u | diff -u "$1/tests/cmake/exported_symbols.txt" -
