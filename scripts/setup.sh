#!/bin/sh
# Installs those of the named Debian or Ubuntu packages that are missing.
set -eu

if ! command -v apt-get >/dev/null; then
    echo "setup: there is no apt-get here; if a later step fails, install the likes of: $*" >&2
    exit 0
fi

missing=
for package; do
    status=$(dpkg-query --show --showformat='${db:Status-Status} ' "$package" 2>/dev/null) || true
    case " $status" in
    *" installed "*) ;;
    *) missing="$missing $package" ;;
    esac
done
[ -n "$missing" ] || exit 0

as_root=
if [ "$(id -u)" != 0 ]; then
    if ! command -v sudo >/dev/null; then
        echo "setup: there is no sudo here; ask root to run: apt-get install$missing" >&2
        exit 1
    fi
    as_root=sudo
fi

echo "setup: installing$missing"
# One unreachable source fails the update, though the others may have all that we need.
$as_root apt-get update -qq || true
# shellcheck disable=SC2086 # the list is to be split
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing
