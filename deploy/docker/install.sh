#!/bin/sh
# Runs `pip "$@"` for an image: at the pinned versions, and trusting the build's `ca` secret if that is not empty.
set -eu
if grep -qs CERTIFICATE /run/secrets/ca; then
    export PIP_CERT=/run/secrets/ca
fi
python -m pip install --quiet 'pip>=25.1'  # the first with dependency groups
exec python -m pip "$@" --constraint constraints.txt
