#!/bin/bash
# Builds the image with buildah and tests it. Needs Debian and root, but no image registry: the
# base is made from this machine's apt mirror. Arguments go to pytest.
#
#   PYTHON    has the project and its `test` extra (default: python3)
#   SCRATCH   a folder to work in and keep, which saves making the base again
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

if [ "$(id -u)" != 0 ] || ! unshare --mount --uts --net --pid --fork true 2>/dev/null; then
    echo "SKIPPED: the container tests need root and the right to make namespaces"
    exit 0
fi

if ! hash buildah mmdebstrap ip 2>/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        buildah crun mmdebstrap iproute2 >/dev/null
fi

if [ -n "${SCRATCH:-}" ]; then
    scratch=$(realpath -m "$SCRATCH")
    mkdir -p "$scratch"
else
    scratch=$(mktemp -d)
    trap 'rm -rf --one-file-system "$scratch"' EXIT
fi

# Images of its own, apart from the machine's. vfs works on any file system.
export CONTAINERS_STORAGE_CONF=$scratch/storage.conf
cat >"$CONTAINERS_STORAGE_CONF" <<END
[storage]
driver = "vfs"
graphroot = "$scratch/images"
runroot = "$scratch/run"
END

make_base() {
    local release container
    release=$(. /etc/os-release && echo "$VERSION_CODENAME")
    # shellcheck disable=SC2016
    mirror() { apt-get indextargets --format '$(REPO_URI)' "Label: Debian" "Codename: $release"; }
    [ -n "$(mirror)" ] || apt-get update -qq
    apt-config dump | grep '^Acquire::\(http\|Check-\)' >"$scratch/apt.conf" || true
    mmdebstrap --quiet --variant=apt --aptopt="$scratch/apt.conf" \
        --include=python3,python3-venv,libpython3-dev,passwd \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/lib/*libpython*.a' \
        "$release" "$scratch/base.tar" "$(mirror | sed -n 1p)"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$scratch/base.tar" / >/dev/null
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" localhost/base >/dev/null
    rm "$scratch/base.tar"
}

if ! buildah inspect --type image localhost/base >/dev/null 2>&1; then
    echo "Making a base image"
    make_base
fi

# The build uses this machine's package index and certificates, lent as mounts.
mkdir -p "$scratch/pip"
cp "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" "$scratch/pip/certificates"
index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null || true)}
cat >"$scratch/pip/pip.conf" <<END
[global]
cert = /root/.config/pip/certificates
${index:+index-url = $index}
END

echo "Building the image"
buildah build --isolation chroot --pull-never --format docker --build-arg BASE=localhost/base \
    --volume "$scratch/pip:/root/.config/pip:ro" --tag localhost/dataserver . \
    >"$scratch/build.log" 2>&1 || { tail -n 40 "$scratch/build.log"; exit 1; }

export DATASERVER_TEST_IMAGE=localhost/dataserver
tests/support/isolated.sh "$python" -m pytest tests/container "$@"
