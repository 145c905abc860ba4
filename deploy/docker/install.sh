#!/bin/sh
# Runs `pip "$@"` for an image: at the pinned versions, and trusting the build's `ca` secret if that is not empty.
# `install.sh torch` installs torch, from $TORCH_INDEX if that is not empty.
set -eu

pip() {
    python -m pip "$@" && return
    if env | grep -qiE '^https?_proxy=(.*[/@])?(localhost|127\.|\[::1\])'; then
        echo "The proxy is on the host's loopback, which a container cannot reach. See 'Proxies' in docs/guides/docker.md." >&2
    fi
    exit 1
}

if grep -qs CERTIFICATE /run/secrets/ca; then
    export PIP_CERT=/run/secrets/ca
fi
pip install --quiet 'pip>=25.1'  # the first with dependency groups
if [ "$1" != torch ]; then
    pip "$@" --constraint constraints.txt
elif [ -z "${TORCH_INDEX:-}" ]; then
    pip install torch --constraint constraints.txt
else
    # As an extra index it would be skipped if it failed or lacked this version, and PyPI's CUDA build taken in silence.
    # It may lack the pinned versions of what torch needs, so the next step pins those.
    pip install --index-url "$TORCH_INDEX" "$(grep '^torch==' constraints.txt)"
fi
