# shellcheck shell=bash
# The toolchain for a wheel that runs on glibc 2.17: GCC 12, for which the kernels are tuned, and libraries as old.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

toolchain=$deps/manylinux
requirements=$toolchain/build-requirements

# pip_of PYTHON ARGUMENT... uses that Python's own pip, since an older pip may not run on it.
pip_of() { "$1" -m pip --disable-pip-version-check "${@:2}"; }

# python_of VERSION prints the path of that interpreter, and installs it if need be.
python_of() {
  from_conda_forge "$deps/python-$1" "python=$1" >&2 && echo "$deps/python-$1/bin/python"
}

install_toolchain() {
  install_packages ninja-build cmake ccache unzip
  make_venv
  # hwloc links libxml2, and this build of that does without 30 MB of ICU.
  from_conda_forge "$toolchain" gxx_impl_linux-64=12.2 sysroot_linux-64=2.17 'libhwloc=2.15=default*' \
    libxml2-16=2.15.4=hbdfff7e_1 fmt=12 cli11=2 nlohmann_json=3
  # This is Intel's build of oneDNN 2.6. conda-forge's needs the C++ runtime of GCC 14.
  [[ -e $toolchain/include/dnnl.hpp ]] || pip_of "$venv/bin/python" install --quiet --no-deps --ignore-installed \
    --prefix "$toolchain" onednn-{,devel-}cpu-gomp==2022.2.1
  install_build_requirements
  # They are gathered at once, because some lie in the cache of micromamba, which may be cleared.
  [[ -d $toolchain/notices ]] ||
    "$venv/bin/python" "$root/scripts/gather_notices.py" "$toolchain" "$requirements" "$toolchain/notices"
}

# pip would install these in a new folder for each build, and the compiler cache would miss whatever includes them.
# The package `wheel` comes too, to pack the result.
install_build_requirements() {
  local list
  list=$(sed -n 's/^requires = \[\(.*\)\]$/\1/p' "$root/pyproject.toml" | sed 's/", "/\n/g; s/"//g; s/$/\nwheel/')
  [[ $(cat "$requirements/list" 2>/dev/null) == "$list" ]] && return
  rm -rf "$requirements"
  pip_of "$(python_of 3.10)" install --quiet --target "$requirements" --requirement /dev/stdin <<<"$list"
  echo "$list" >"$requirements/list"
}
