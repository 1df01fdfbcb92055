#!/bin/bash
# Sourced by test-systemd and test-incus, which try the .deb in the lab under real systemd.
# Each runs twice: outside the lab to boot it, and in it as `SCRIPT --inside WORK`.

# Sets $work to a directory that holds the .deb, and that is removed on exit.
build_package() {
    work=$(mktemp -d /var/tmp/overbook-systemd.XXXXXX)
    trap 'rm -rf "$work"' EXIT
    "$(dirname "$(realpath "$0")")/build-deb" "$work" >/dev/null
    dpkg-deb --extract "$work"/overbook_*.deb "$work/unpacked"
}

boot_lab() { # LAB-OPTION...
    # Only the first target, so that none of this machine's own services starts. The masked ones
    # would walk its files, slowly, and empty the lab's view of /tmp.
    local masks
    masks=$(printf 'systemd.mask=%s.service ' systemd-tmpfiles-setup systemd-firstboot ldconfig \
        systemd-sysusers systemd-journal-catalog-update systemd-binfmt apparmor)
    # If this machine is a container, its marker would make systemd ignore the kernel's arguments.
    printf '%s\n' '#!/bin/sh' '/bin/rm -f /.dockerenv' 'exec /lib/systemd/systemd' >"$work/init"
    chmod +x "$work/init"
    "$work/unpacked/usr/bin/overbook" lab "$@" --accel tcg --memory 2G --swap 1G \
        --overlay --init "$work/init" \
        --append "systemd.unit=sysinit.target apparmor=0 transparent_hugepage=never" \
        --append "systemd.show_status=0 systemd.default_timeout_start_sec=600 $masks" \
        -- "$(realpath "$0")" --inside "$work"
}

# Waits for systemd, and has any later failure print the logs of overbook and of the manager.
enter_lab() { # MANAGER-UNIT
    manager=$1
    trap 'echo "failed at line $LINENO"; journalctl -n 80 -u overbook -u "$manager" --no-pager' ERR
    set -E
    export SYSTEMD_PAGER=
    eventually systemctl is-active sysinit.target
}

install_package() { # WORK
    # Triggers would only rebuild the index of man pages, slowly.
    dpkg --no-triggers --install "$1"/overbook_*.deb
}

step() {
    echo "== $* (at ${SECONDS}s)"
}

eventually() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 1
    done
    echo "never true: $*" >&2
    return 1
}

guest_is() { # JQ-CONDITION
    overbook status --json vm:web-1 | jq -e ".targets[0] | $1"
}
