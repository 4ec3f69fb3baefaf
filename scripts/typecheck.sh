#!/usr/bin/env bash
# mypy takes a package's name from its directory, and the checkout can have any name.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
ln -s "$root" "$temp_directory/agent_reach"
cd "$temp_directory"
"$root/.venv/bin/mypy" --config-file "$root/pyproject.toml" --cache-dir "$root/.mypy_cache" -p agent_reach
