# Corrects the sources.list that mmdebstrap writes by default. It runs as mmdebstrap's setup hook.
# Usage: sh apt_sources.sh TREE [MIRROR]
set -eu
tree=$1
mirror=${2:-}
mirror=${mirror%/}
list=$tree/etc/apt/sources.list

# Through apt, so that it uses the same proxy and transports as the build.
serves() {
  APT_CONFIG=$MMDEBSTRAP_APT_CONFIG /usr/lib/apt/apt-helper -o Acquire::Retries=0 -o Acquire::http::Timeout=15 \
    download-file "$1/dists/$2/InRelease" "$tree/probe" </dev/null >/dev/null 2>&1 && rm "$tree/probe"
}

# Prints the suite's line for the first of the archives that serves it.
first_of() {
  for archive; do
    if serves "$archive" "$suite"; then
      echo "deb $archive $suite $components"
      return
    fi
  done
  echo "vmpool: this build lacks the fixes in $suite, which no archive serves. Add that suite to your mirror." >&2
}

# mmdebstrap may tie a line to a keyring of the host's, which can be too old for the suite.
sed 's/ \[signed-by=[^]]*\]//' "$list" | while read -r _ default suite components; do
  if [ -z "$mirror" ]; then
    echo "deb $default $suite $components"
    continue
  fi
  case $suite in
  *-security) first_of "$mirror-security" "$mirror" "$default" ;;
  *-updates) first_of "$mirror" ;;
  *) echo "deb $mirror $suite $components" ;;
  esac
done >"$list.new"
mv "$list.new" "$list"
