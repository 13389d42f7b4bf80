#!/bin/sh
# Install or upgrade to ai-memory @VERSION@ on Linux or macOS: download, check, and run `init`.
# With --yes, `init` asks nothing. In a pipe, that is `... | sh -s -- --yes`.
#
# Nothing runs before the last line, so a script that arrives cut short does nothing.
set -eu

version='@VERSION@'
downloads='@DOWNLOADS@'
checksums='@CHECKSUMS@'

fail() {
  printf 'ai-memory: %s\n' "$*" >&2
  exit 1
}

has() {
  command -v "$1" >/dev/null 2>&1
}

this_platform() {
  machine=$(uname -m)
  case $(uname -s) in
    Linux) system=linux ;;
    Darwin)
      system=macos
      # Under Rosetta, uname reports Intel. The hooks' path names the platform, and must not vary.
      [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" != 1 ] || machine=arm64
      ;;
    MINGW* | MSYS* | CYGWIN*) fail "on Windows, use $downloads/install.ps1 in PowerShell" ;;
    *) system=$(uname -s) ;;
  esac
  case $machine in
    amd64) machine=x86_64 ;;
    aarch64) machine=arm64 ;;
  esac
  echo "$system-$machine"
}

download() {
  if has curl; then
    curl --fail --silent --show-error --location --retry 2 --output "$2" "$1"
  elif has wget; then
    wget -q -O "$2" "$1"
  else
    fail "install curl or wget, and run this again"
  fi
}

checksum_of() {
  if has sha256sum; then
    sha256sum <"$1"
  elif has shasum; then
    shasum -a 256 <"$1"
  else
    fail "install sha256sum or shasum, and run this again"
  fi
}

unpack() {
  if has unzip; then
    unzip -q "$1" -d "$2"
  elif has python3; then # many Linux images have this and no unzip
    python3 -I -m zipfile -e "$1" "$2"
  else
    fail "install unzip, and run this again"
  fi
}

run_init() {
  # In a pipe, standard input is this script, so the answer has to come from the terminal itself.
  if (: </dev/tty) 2>/dev/null; then
    "$program" init "$@" </dev/tty
  else
    "$program" init "$@" </dev/null
  fi
}

main() {
  case $* in
    '' | -y | --yes) ;;
    *) fail "the only option is --yes, and this was given: $*" ;;
  esac

  platform=$(this_platform)
  zip=ai-memory-$version-$platform.zip
  wanted=$(echo "$checksums" | while read -r sum name; do [ "$name" != "$zip" ] || echo "$sum"; done)
  [ -n "$wanted" ] ||
    fail "version $version has no build for $platform; install it from source: @REPOSITORY@"

  # `init` copies the program into its data directory, so the download need not be kept.
  scratch=$(mktemp -d "${TMPDIR:-/tmp}/ai-memory-install.XXXXXX") ||
    fail "set TMPDIR to a folder that you can write to"
  trap 'rm -rf "$scratch"' EXIT
  trap 'exit 1' HUP INT TERM
  program=$scratch/ai-memory

  echo "Downloading $downloads/$zip"
  download "$downloads/$zip" "$scratch/$zip" || fail "the download failed, and nothing was installed"
  found=$(checksum_of "$scratch/$zip")
  [ "${found%% *}" = "$wanted" ] ||
    fail "the download is damaged, and nothing was installed: its SHA-256 is ${found%% *}, not $wanted"
  unpack "$scratch/$zip" "$scratch" || fail "could not unpack into $scratch, and nothing was installed"
  chmod +x "$program"
  "$program" --version </dev/null ||
    fail "the program does not start here, and nothing was installed. It needs a TMPDIR that" \
      "allows programs, and on Linux glibc 2.17 or later"
  run_init "$@"
}

{ main "$@"; }
