#!/usr/bin/env bash
# Writes the .env of docker-compose.yml, with random secrets.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ $# != 1 || $1 != http*://* || $1 == *"'"* ]]; then
    echo "Usage: deploy/new-env.sh WEBHOOK_URL  (the URL of the default channel; write ' as %27)" >&2
    exit 2
fi
if [[ -e .env ]]; then
    echo ".env already exists and was not changed: stored requests can be decrypted only with its keys." >&2
    exit 1
fi

lines=("WEBHOOK_URL='$1'")
lines+=("WEBHOOK_SECRET=whsec_$(openssl rand -base64 32)")
for name in POSTGRES_PASSWORD REDIS_PASSWORD PAYLOAD_KEY LINK_KEY AGENT_KEY OPERATOR_KEY; do
    lines+=("$name=$(openssl rand -hex 32)")
done
umask 077
printf '%s\n' "${lines[@]}" >.env
echo "Wrote .env. Keep a copy somewhere safe."
