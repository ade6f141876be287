# Shared by the scripts here. Source it: it becomes root and moves to the top of the checkout.

if ((EUID != 0)); then
  echo "Sandboxes need root, so this goes on under sudo." >&2
  exec sudo --preserve-env "$0" "$@"
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PWD/.venv/bin:$PATH:/usr/sbin:/sbin"

IMAGE_PACKAGES=(ca-certificates debian-archive-keyring erofs-utils mmdebstrap skopeo umoci util-linux)
FIRECRACKER_PACKAGES=(bc bison e2fsprogs flex gcc libc6-dev libelf-dev make nftables xz-utils)

step() {
  printf '\n== %s\n' "$*"
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. This goes on as if the like of these were installed: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    step "Installing ${missing[*]}"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
  fi
}

# Takes what pip is to install, such as `.` or `.[dev]`.
install_project() {
  if [[ ! -x .venv/bin/pip ]]; then
    rm -rf .venv
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3 python3-venv
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "vmpool needs Python 3.11 or later. Put one first on PATH, as python3." >&2
      exit 1
    fi
    python3 -m venv .venv
  fi
  local stamp
  stamp=.venv/installed-$({ echo "$1" && cat pyproject.toml; } | sha256sum | cut -c1-16)
  if [[ ! -e $stamp ]]; then
    step "Installing vmpool into .venv"
    pip install --quiet --editable "$1"
    touch "$stamp"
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
