#!/bin/bash
# Builds the writegate image, two static binaries and nothing else, without Docker.
set -euo pipefail

usage() {
  cat <<END
Usage: $0 [--tag NAME:TAG] [--output FILE] [--profile PROFILE] [--rootfs DIR]

  --tag      the image's name (default: $tag)
  --output   the archive, in the format of \`docker save\` (default: $output)
  --profile  the cargo profile (default: $profile)
  --rootfs   put the image's files into DIR, and make no archive
END
}
die() { echo "error: $*" >&2; exit 1; }

source=$(dirname "$(readlink -f "$0")")
tag=localhost/writegate:$(sed -n 's/^version = "\(.*\)"/\1/p' "$source/Cargo.toml" | head -n1)
output=$source/target/writegate-image.tar
profile=release
rootfs=
while (($#)); do
  case $1 in
    --tag) tag=${2:?--tag needs a value} ;;
    --output) output=${2:?--output needs a value} ;;
    --profile) profile=${2:?--profile needs a value} ;;
    --rootfs) rootfs=${2:?--rootfs needs a value} ;;
    -h | --help) usage; exit ;;
    *) usage >&2; exit 2 ;;
  esac
  shift 2
done

[[ $tag =~ ^[a-z0-9][a-z0-9._:/-]*:[A-Za-z0-9_][A-Za-z0-9._-]*$ ]] ||
  die "--tag must be like registry.example.com/writegate:0.2.0"
case $(uname -sm) in
  "Linux x86_64") architecture=amd64 ;;
  "Linux aarch64") architecture=arm64 ;;
  *) die "this needs Linux on x86_64 or aarch64; elsewhere, use \`docker build .\`" ;;
esac

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
files=${rootfs:-$scratch/rootfs}
binaries=(writegate writegate-node-lifecycle)
for binary in "${binaries[@]}"; do
  # Only the last step differs from an ordinary build, so the two share all compiled libraries.
  built=$(cargo rustc --manifest-path "$source/Cargo.toml" --locked --profile "$profile" \
    --bin "$binary" --message-format json-render-diagnostics \
    -- -C target-feature=+crt-static -C strip=symbols |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
  install -D -m 755 "$built" "$files/$binary"
done
[[ -z $rootfs ]] || exit 0

# No times or owners, so that the same binaries give the same digest.
pack() { tar --create --format=ustar --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"; }
pack --file "$scratch/layer.tar" --directory "$files" "${binaries[@]}"
cat >"$scratch/config.json" <<END
{
  "architecture": "$architecture",
  "os": "linux",
  "config": {"Env": ["PATH=/"], "User": "65532:65532", "Entrypoint": ["/writegate"]},
  "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$scratch/layer.tar" | cut -d' ' -f1)"]}
}
END
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$tag\"], \"Layers\": [\"layer.tar\"]}]" >"$scratch/manifest.json"
mkdir -p "$(dirname "$output")"
pack --directory "$scratch" manifest.json config.json layer.tar >"$output"
echo "$tag is in $output"
