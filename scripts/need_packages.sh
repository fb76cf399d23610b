#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing. Where that would take a password,
# or there is no apt, it only says what is wanted: the tools may well be there by other means.
set -euo pipefail

if ! command -v apt-get > /dev/null; then
  echo "This step uses the tools of these Debian packages: $*"
  exit 0
fi

missing=()
for package in "$@"; do
  status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2> /dev/null || true)
  [[ $status == installed* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes -o DPkg::Lock::Timeout=300)
if ((EUID != 0)); then
  if ! sudo --non-interactive true 2> /dev/null; then
    echo "If this step fails, run: sudo apt-get install ${missing[*]}" >&2
    exit 0
  fi
  apt=(sudo "${apt[@]}")
fi
echo "Installing ${missing[*]}"
"${apt[@]}" update
"${apt[@]}" install --no-install-recommends "${missing[@]}"
