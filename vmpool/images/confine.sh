# Runs a program on untrusted files: in a root that has only the system's programs and the paths named, with
# only the capabilities that it takes to give files their owners and attributes.
# Usage: sh confine.sh EMPTY-DIRECTORY MOST-FILE-BYTES [ro:PATH | rw:PATH]... -- PROGRAM ARGUMENT...
# It must start in mount and pid namespaces of its own.
set -eu
root=$1 most_bytes=$2
shift 2
mount -t tmpfs -o size=64m,mode=755,nodev none "$root"
mkdir "$root/proc" "$root/tmp" "$root/dev"

bind() {
  if [ -d "$1" ]; then
    mkdir -p "$root$1"
  elif [ ! -e "$root$1" ]; then
    mkdir -p "$root${1%/*}"
    touch "$root$1"
  fi
  mount --bind "$1" "$root$1"
  mount -o "remount,bind,nodev,nosuid,$2" "$root$1"
}

for directory in /usr /bin /sbin /lib /lib64; do
  if [ -L "$directory" ]; then
    cp -P "$directory" "$root$directory"
  elif [ -d "$directory" ]; then
    bind "$directory" ro
  fi
done
while [ "$1" != -- ]; do
  bind "${1#*:}" "${1%%:*}"
  shift
done
shift
mount -t proc -o ro,nosuid,nodev,noexec,subset=pid proc "$root/proc"
exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8 prlimit "--fsize=$most_bytes" unshare "--root=$root" --wd=/ \
  setpriv --no-new-privs --inh-caps=-all --bounding-set=-all,+chown,+dac_override,+fowner,+fsetid,+mknod,+setfcap "$@"
