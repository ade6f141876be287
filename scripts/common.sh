# Shared by the scripts here. Source it: it becomes root and moves to the top of the checkout.
# PYTHON names the interpreter for .venv. Without it, the first on PATH that is new enough is taken.

# Prints the path of the interpreter behind a name or a shim, if it is a final release of 3.11 or later.
# Ubuntu 22.04's python3.11 is a release candidate from 2022.
usable_python() {
  "$1" -c 'import os, sys
if sys.version_info < (3, 11, 0, "final"): sys.exit(1)
print(os.path.realpath(sys.executable))' 2>/dev/null
}

find_python() {
  local name
  for name in python3 python3.{14..11}; do
    usable_python "$name" && return
  done
  return 0
}

# sudo replaces PATH, so what depends on the caller's is looked up first.
if [[ -n ${PYTHON:-} ]]; then
  if ! FOUND_PYTHON=$(usable_python "$PYTHON"); then
    echo "PYTHON is $PYTHON, which is not Python 3.11 or later. Correct it, or unset it." >&2
    exit 1
  fi
  PYTHON=$FOUND_PYTHON
fi
export FOUND_PYTHON=${FOUND_PYTHON:-$(find_python)}
MAMBA_EXE=$(type -P micromamba || echo "${MAMBA_EXE:-}")
export MAMBA_EXE

if ((EUID != 0)); then
  echo "Sandboxes need root, so this goes on under sudo." >&2
  exec sudo --preserve-env bash "$0" "$@"
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PWD/.venv/bin:$PATH:/usr/sbin:/sbin${MAMBA_EXE:+:${MAMBA_EXE%/*}}"

IMAGE_PACKAGES=(ca-certificates erofs-utils mmdebstrap skopeo umoci util-linux)
FIRECRACKER_PACKAGES=(bc bison e2fsprogs flex gcc libc6-dev libelf-dev make nftables xz-utils)

step() {
  printf '\n== %s\n' "$*"
}

is_debian_family() {
  grep -Eqs '^ID(_LIKE)?=.*(debian|ubuntu)' /etc/os-release
}

# Elsewhere it installs nothing, and vmpool names what is missing with that distribution's remedy.
install_packages() {
  if ! is_debian_family; then
    echo "This is not Debian or Ubuntu, so nothing is installed. On Debian this step needs: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    step "Installing ${missing[*]}"
    apt-get update -qq
    # Ubuntu's needrestart would otherwise restart services, or ask about it out of sight.
    DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
      apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
  fi
}

# Takes a directory, a package such as `python=3.13`, and the Python that is to run the installer.
install_from_conda_forge() {
  step "Installing $2 from conda-forge into $1"
  local installer=.venv/conda-installer
  rm -rf "$1" "$installer"
  make_venv "$3" "$installer"
  "$installer/bin/pip" install --quiet --only-binary=:all: py-rattler
  "$installer/bin/python" scripts/conda_install.py "$PWD/$1" "$2"
  rm -rf "$installer"
}

# Takes an interpreter and a directory.
make_venv() {
  # Debian splits ensurepip off into a package for each version.
  "$1" -c 'import ensurepip' 2>/dev/null ||
    install_packages "$("$1" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
  "$1" -m venv "$2"
}

venv_is_usable() {
  [[ -x .venv/bin/pip && -x .venv/bin/python ]] && [[ -z ${PYTHON:-} || .venv/bin/python -ef $PYTHON ]]
}

make_project_venv() {
  rm -rf .venv
  # What was found may have been in the .venv that is now gone.
  [[ -x $FOUND_PYTHON ]] || FOUND_PYTHON=$(find_python)
  if [[ -z $FOUND_PYTHON ]] && ! type -P python3 >/dev/null; then
    install_packages python3
    FOUND_PYTHON=$(find_python)
  fi
  if [[ -z $FOUND_PYTHON ]]; then
    if ! type -P python3 >/dev/null; then
      echo "This host has no Python. Install 3.11 or later, and put it on PATH or name it in PYTHON." >&2
      exit 1
    fi
    echo "vmpool needs Python 3.11 or later, and found none. To use one of your own, name it in PYTHON." >&2
    install_from_conda_forge .venv/python python=3.13 python3
    FOUND_PYTHON=$PWD/.venv/python/bin/python3
  fi
  make_venv "$FOUND_PYTHON" .venv
}

# Takes what pip is to install, such as `.` or `.[dev]`.
install_project() {
  venv_is_usable || make_project_venv
  local stamp
  stamp=.venv/installed-$({ echo "$1" && cat pyproject.toml; } | sha256sum | cut -c1-16)
  if [[ ! -e $stamp ]]; then
    step "Installing vmpool into .venv"
    pip install --quiet --editable "$1"
    touch "$stamp"
  fi
}

# The tests' JavaScript tools need Node.js 18, and Ubuntu 22.04 has 12.
install_node() {
  PATH=$PWD/.venv/node/bin:$PATH
  type -P npm >/dev/null || install_packages nodejs npm
  if ! node -e 'process.exit(parseInt(process.versions.node) < 18 ? 1 : 0)'; then
    install_from_conda_forge .venv/node nodejs=22 python
    hash -r
  fi
}

kvm_may_work() {
  python -c 'import sys, vmpool.host.kvm as kvm; sys.exit(bool(kvm.kvm_problem()))'
}

# Takes what pip is to install, and leaves the host ready to run sandboxes.
set_up() {
  install_packages "${IMAGE_PACKAGES[@]}"
  install_project "$1"
  if kvm_may_work; then
    install_packages "${FIRECRACKER_PACKAGES[@]}"
  fi
  step "Setting up"
  vmpool setup
}
