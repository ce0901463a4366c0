#!/bin/sh
# Runs a command in namespaces of its own, with no way out to a network. Whatever the command
# starts, mounts or configures ends with it.
set -eu

if [ "${DATASERVER_TEST_ISOLATED:-}" != entering ]; then
    spaces="--net --mount --uts --pid --fork --kill-child --mount-proc"
    [ "$(id -u)" = 0 ] || spaces="--map-root-user $spaces"
    # shellcheck disable=SC2086
    if ! unshare $spaces true 2>/dev/null; then
        echo "SKIPPED: this machine does not allow namespaces, which these tests need"
        exit 0
    fi
    if ! PATH=$PATH:/usr/sbin command -v ip >/dev/null; then
        apt-get update -qq && apt-get install -qq iproute2 >/dev/null
    fi
    # shellcheck disable=SC2086
    DATASERVER_TEST_ISOLATED=entering exec unshare $spaces sh "$0" "$@"
fi

export DATASERVER_TEST_ISOLATED=1 PATH="$PATH:/usr/sbin"
ip link set lo up
hostname localhost
resolver=$(mktemp)
echo "nameserver 127.0.0.1" >"$resolver"
[ ! -e /etc/resolv.conf ] || mount --bind "$resolver" /etc/resolv.conf
rm "$resolver"
"$@" # not exec: as process 1, this shell reaps the orphans
exit
