#!/usr/bin/env bash
# Before C++20, each C++ header gives the one error that says so, and the C header gives none.
#   old_standards_test.sh INCLUDE_FOLDER COMPILER...
set -euo pipefail

include=$1
shift
# compile COMPILER LANGUAGE STANDARD HEADER [CODE]
compile() {
  printf '#include <hostmoe/%s>\n%s\n' "$4" "${5:-}" |
    LC_ALL=C "$1" -x "$2" "-std=$3" -Wall -Wextra -Werror -fsyntax-only -I "$include" - 2>&1
}

for compiler in "$@"; do
  compile "$compiler" c c99 hostmoe.h
  for standard in c++98 c++17; do
    compile "$compiler" c++ "$standard" hostmoe.h
    for header in "$include"/hostmoe/*.hpp; do
      # The program's own use of the library must not add errors either.
      errors=$(compile "$compiler" c++ "$standard" "${header##*/}" 'hostmoe::Backend backend;' | grep 'error:' || true)
      if [[ $errors != *'hostmoe needs C++20'* || $errors == *$'\n'* ]]; then
        echo "$compiler -std=$standard on $header gives: ${errors:-no error}"
        exit 1
      fi
    done
  done
done
