# shellcheck shell=bash
# What the other scripts share: installing packages, the Python environment and building.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# What the scripts download and cache is outside the checkout, so that a second clone need not do it again.
deps=${XDG_CACHE_HOME:-$HOME/.cache}/hostmoe
venv=$deps/venv

if [[ -z ${CMAKE_GENERATOR:-} ]] && { command -v apt-get || command -v ninja; } >/dev/null; then
  export CMAKE_GENERATOR=Ninja # It keeps the cores busy across targets, which Make does not.
fi
export CCACHE_DIR=${CCACHE_DIR:-$deps/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
# Without cached bytecode, every import of PyTorch or transformers compiles them anew, which takes many seconds.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$deps/bytecode

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Scripts may run side by side, and apt fails where it could wait.
apt_get() {
  mkdir -p "$deps"
  { flock 9 && as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"; } 9>"$deps/apt.lock"
}

update_package_lists() { apt_get update; }

# Compilers and linters spend less time on page faults if glibc gives them huge pages.
on_huge_pages() { GLIBC_TUNABLES=glibc.malloc.hugetlb=1 "$@"; }

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "Not a Debian or Ubuntu system: expecting the equivalents of these packages: $*" >&2
    return
  fi
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}" >&2
  update_package_lists
  apt_get install -y --no-install-recommends "${missing[@]}"
}

install_build_packages() {
  install_packages g++ make ninja-build cmake ccache libhwloc-dev libdnnl-dev libfmt-dev libcli11-dev nlohmann-json3-dev
  if [[ -z ${CXX:-} ]] && (($(g++ -dumpversion | cut -d. -f1) < 12)); then
    install_packages g++-12
    export CXX=g++-12
  fi
}

# install_requirements ENVIRONMENT FILE [OPTION]...
# uv takes a fraction of pip's time, but only pip reads pip's settings, which may name a mirror.
install_requirements() {
  "$venv/bin/uv" pip install --quiet --no-cache --python "$1/bin/python" --requirement "${@:2}" ||
    "$venv/bin/pip" --python "$1/bin/python" install --quiet --requirement "${@:2}"
}

make_venv() {
  cmp -s "$root/scripts/requirements.txt" "$venv/requirements.txt" && return
  install_packages python3 python3-venv
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check uv
  install_requirements "$venv" "$root/scripts/requirements.txt"
  cp "$root/scripts/requirements.txt" "$venv/"
}

# from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
  [[ $(cat "$1/packages" 2>/dev/null) == "${*:2}" ]] && return
  command -v micromamba >/dev/null || { echo "This needs micromamba, to install ${*:2}" >&2 && return 1; }
  rm -rf "$1"
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${@:2}"
  echo "${*:2}" >"$1/packages"
}

# configure FOLDER [CMAKE_OPTION]...
configure() {
  CMAKE_CXX_COMPILER_LAUNCHER=$(command -v ccache) cmake -S "$root" -B "$root/$1" --log-level=WARNING "${@:2}"
}

# build FOLDER [TARGET]...
build() {
  on_huge_pages cmake --build "$root/$1" --parallel "$(nproc)" ${2:+--target} "${@:2}"
}
