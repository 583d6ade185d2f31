# shellcheck shell=bash
# What the scripts that boot Debian's kernel in an emulator share.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
rig=$deps/rig

# The package is unpacked, not installed.
fetch_kernel() {
  [[ -f $rig/vmlinuz ]] && return
  local package
  update_package_lists
  package=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 ~ /Depends:/ && !found++ { print $2 }')
  (cd "$scratch" && apt-get download -qq "${package:?this system does not offer the kernel of Debian}")
  mkdir -p "$rig"
  dpkg-deb --fsys-tarfile "$scratch"/linux-image-*.deb | tar -x -C "$scratch" --wildcards './boot/vmlinuz-*'
  mv "$scratch"/boot/vmlinuz-* "$rig/vmlinuz"
}

# make_initrd PROGRAM [ARGUMENT]...
make_initrd() {
  local tree=$scratch/tree
  mkdir -p "$tree"/{bin,lib,proc,sys,tmp}
  cp "$(command -v busybox)" "$1" "$tree/bin"
  ldd "$1" | awk '$2 == "=>" { print $3 }' | xargs cp --dereference --target-directory "$tree/lib"
  cp --dereference --parents /lib64/ld-linux-x86-64.so.2 "$tree"
  cat >"$tree/init" <<EOF
#!/bin/busybox sh
busybox mount -t proc proc /proc
busybox mount -t sysfs sysfs /sys
busybox mount -t cgroup2 cgroup2 /sys/fs/cgroup
$(basename "$1") --gtest_color=no $(printf '%q ' "${@:2}")
echo "exit status \$?"
busybox sleep 1 # lets the serial line drain
busybox poweroff -f
EOF
  chmod +x "$tree/init"
  (cd "$tree" && find . | cpio --quiet --create --format newc) >"$scratch/initrd"
}

# passed LOG
passed() { grep -qE '^\[  PASSED  \] [1-9]' "$1" && grep -q '^exit status 0' "$1"; }
