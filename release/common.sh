# shellcheck shell=bash disable=SC2034
# What the scripts in this folder share. They source it, and then run in the root of the repository.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export LC_ALL=C
umask 022

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
host=$(uname -sm | tr '[:upper:] ' '[:lower:]-' | sed 's/x86_64/amd64/; s/aarch64/arm64/')
# Each platform's binaries go to a folder of its name here, beside Cargo's own files.
compiled=$(mkdir -p "${CARGO_TARGET_DIR:-target}" && cd "${CARGO_TARGET_DIR:-target}" && pwd)/compiled

fail() {
    echo "$0: $*" >&2
    exit 2
}

# Rust's name for a platform.
triple_of() {
    case $1 in
        linux-amd64) echo x86_64-unknown-linux-gnu ;;
        linux-arm64) echo aarch64-unknown-linux-gnu ;;
        darwin-amd64) echo x86_64-apple-darwin ;;
        darwin-arm64) echo aarch64-apple-darwin ;;
        *) fail "$1 is none of linux-amd64, linux-arm64, darwin-amd64 and darwin-arm64" ;;
    esac
}

# Puts these packages of conda-forge on the PATH, from a prefix that holds just them.
use_conda() {
    local prefix
    prefix=$HOME/.cache/failopen-release/$(echo "$*" | cksum | cut -d ' ' -f 1)
    if [[ ! -e $prefix/.complete ]]; then
        command -v micromamba > /dev/null || fail "micromamba is needed: see docs/development.md"
        micromamba create -qy -p "$prefix" -c conda-forge "$@" >&2
        touch "$prefix/.complete"
    fi
    PATH=$prefix/bin:$PATH
}

# Installs those of these Debian packages that are missing.
use_debian() {
    command -v dpkg > /dev/null || fail "this needs Debian 12: see docs/development.md"
    dpkg --status "$@" > /dev/null 2>&1 && return
    ((EUID == 0)) || fail "run this first, as root: apt-get install $*"
    apt-get update -q >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "$@" >&2
}

# The same checksums need the same compiler. 1.94 is the newest that conda-forge has for all four platforms.
use_rust() {
    local rust=1.94.0 system=${host%-*}
    use_conda "rust=$rust" "rust-std-$(triple_of "$system-amd64")=$rust" "rust-std-$(triple_of "$system-arm64")=$rust"
}
