# shellcheck shell=bash
# What the other scripts share: installing packages, the Python environment and building.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=$root/.deps
venv=$deps/venv

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

update_package_lists() { as_root apt-get update -qq; }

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
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

install_build_packages() {
  install_packages g++ make cmake libhwloc-dev libdnnl-dev libfmt-dev libcli11-dev nlohmann-json3-dev
  if [[ -z ${CXX:-} ]] && (($(g++ -dumpversion | cut -d. -f1) < 12)); then
    install_packages g++-12
    export CXX=g++-12
  fi
}

make_venv() {
  cmp -s "$root/scripts/requirements.txt" "$venv/requirements.txt" && return
  install_packages python3 python3-venv
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$root/scripts/requirements.txt"
  cp "$root/scripts/requirements.txt" "$venv/"
}

# configure FOLDER [CMAKE_OPTION]...
configure() {
  cmake -S "$root" -B "$root/$1" --log-level=WARNING "${@:2}"
}

# build FOLDER [TARGET]...
build() {
  cmake --build "$root/$1" --parallel "$(nproc)" ${2:+--target} "${@:2}"
}
