# shellcheck shell=bash disable=SC2034
# What the scripts share. They keep all that they fetch or build in the lab folder.

set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$repo/target}")
lab=$target/lab
kindling=$target/release/kindling

die() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# Runs the calling script again as root, in a mount namespace of its own, so that however it ends,
# it leaves no mount or loop device behind.
enter_private_root() {
    [[ ${KINDLING_PRIVATE_ROOT:-} == "$0" ]] && return
    as_root env "KINDLING_PRIVATE_ROOT=$0" unshare --mount -- "$0" "$@"
    exit
}

# Builds one test or benchmark with `cargo ARGUMENTS...`, and prints the path of its program.
built_by() {
    cargo "$@" --no-run --message-format json-render-diagnostics |
        sed -n 's|.*"executable":"\([^"]*/deps/[^"]*\)".*|\1|p'
}

# usage: debian_tree VARIANT PACKAGES FOLDER
debian_tree() {
    local mirror
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | grep -m1 '^http' || true)
    unshare --mount mmdebstrap --quiet --mode root --variant "$1" --include "$2" \
        --keyring /usr/share/keyrings/debian-archive-keyring.gpg trixie "$3" ${mirror:+"$mirror"}
}

# The folder of Debian's newest PostgreSQL.
postgresql_programs() {
    dirname "$(printf '%s\n' /usr/lib/postgresql/*/bin/postgres | sort -V | tail -1)"
}

has_kvm() {
    [[ -e /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo
}

# Starts `PROGRAM serve ARGUMENTS...` on a free port, sets `daemon` to its pid, and waits for it.
start_daemon() {
    rm -f "$KINDLING_STATE_DIR/url"
    "$1" serve --listen 127.0.0.1:0 "${@:2}" &
    daemon=$!
    until [[ -s $KINDLING_STATE_DIR/url ]]; do
        kill -0 "$daemon" 2>/dev/null || die "the daemon did not start"
        sleep 0.1
    done
}

# Stops the daemon, and removes a state folder that was made for one run.
discard_state() {
    if [[ -n ${daemon:-} ]] && kill "$daemon" 2>/dev/null; then wait "$daemon" || true; fi
    if mountpoint -q "$KINDLING_STATE_DIR/store"; then umount "$KINDLING_STATE_DIR/store"; fi
    rm -rf "$KINDLING_STATE_DIR"
}

# Hides Debian's apt sources in this mount namespace, to imitate Ubuntu.
hide_apt_sources() {
    for folder in /etc/apt/sources.list.d /var/lib/apt/lists; do mount -t tmpfs tmpfs "$folder"; done
    if [[ -e /etc/apt/sources.list ]]; then mount --bind /dev/null /etc/apt/sources.list; fi
}
