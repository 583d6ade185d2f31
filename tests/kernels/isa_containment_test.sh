#!/usr/bin/env bash
# An object built with instruction-set flags may offer the linker its table and nothing else. Any other function in it
# could be picked for callers on older CPUs.
#   isa_containment_test.sh OBJECT
set -euo pipefail

symbols=$(nm --demangle --defined-only --extern-only "$1")
echo "$symbols"
[[ $(wc -l <<<"$symbols") -eq 1 && $symbols == *" hostmoe::kernels::k"*Table ]]
