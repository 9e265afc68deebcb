# shellcheck shell=bash disable=SC2154
# For the checks of the Debian package. Such a check defines `first_boot PACKAGE` and `second_boot`,
# and calls `check_under_systemd "$@"`. Each runs under a systemd of its own in the rig, which then
# shuts down.

# usage: boot PACKAGE FUNCTION
boot() {
    mkdir -p /var/lib/kindling /out
    mount --bind "$KINDLING_STATE_DIR" /var/lib/kindling
    cat >/etc/systemd/system/check.service <<END
[Unit]
SuccessAction=exit
FailureAction=exit
[Service]
Type=oneshot
ExecStart=$check $2 $1
StandardOutput=append:/out/log
END
    printf '%s\n' '[Manager]' ShowStatus=no >/etc/systemd/system.conf
    for unit in getty.target tmp.mount systemd-{udevd,udev-trigger,remount-fs,sysctl,modules-load}.service; do
        ln -sf /dev/null "/etc/systemd/system/$unit"
    done
    # A unit gets its credentials only if mounts are shared, and in a container systemd does not see to that.
    env -i container=rig unshare --pid --fork --mount-proc sh -c \
        'mount --make-rshared / && exec /usr/lib/systemd/systemd --unit check.service'
}

# Creates a sandbox with a process that counts in its memory.
start_counter() {
    kindling create >/out/id
    kindling exec "$(</out/id)" -- mkfifo /ask /told
    # shellcheck disable=SC2016
    kindling exec "$(</out/id)" --background -- bash -c 'while read -r _ </ask; do echo $((++n)) >/told; done'
}

# usage: count EXPECTED AFTER_WHAT
count() {
    local found
    kindling exec "$(</out/id)" -- sh -c 'echo > /ask'
    found=$(kindling exec "$(</out/id)" -- cat /told)
    [[ $found == "$1" ]] || die "after $2 the count is '$found', not $1"
    echo "The sandbox runs on after $2."
}

check_under_systemd() {
    local package check
    check=$repo/scripts/$(basename "$0")
    cd / || exit
    case ${1:-} in
    '')
        package=$("$repo/scripts/build-deb")
        "$repo/scripts/rig" --with "$package" "$check" in_the_rig "$package"
        ;;
    in_the_rig)
        touch /out/log
        tail --follow --pid $$ /out/log &
        boot "$2" first_boot
        boot "$2" second_boot
        [[ -e /out/passed ]] || die "it did not pass"
        ;;
    first_boot) first_boot "$2" ;;
    second_boot)
        second_boot
        touch /out/passed
        ;;
    *) die "usage: $(basename "$0")" ;;
    esac
}
