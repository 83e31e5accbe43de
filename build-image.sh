#!/bin/bash
# Builds the writegate image, two static binaries and this machine's CA roots, without Docker.
set -euo pipefail

usage() {
  cat <<END
Usage: $0 [--tag NAME:TAG] [--output FILE] [--profile PROFILE] [--arch ARCH] [--rootfs DIR]

  --tag      the image's name (default: $tag)
  --output   the archive, in the format of \`docker save\` (default: $output)
  --profile  the cargo profile (default: $profile)
  --arch     amd64 or arm64 (default: this machine's). Another needs its Rust target and its gcc
  --rootfs   put the image's files into DIR, and make no archive
END
}
die() { echo "error: $*" >&2; exit 1; }

source=$(dirname "$(readlink -f "$0")")
tag=localhost/writegate:$(sed -n 's/^version = "\(.*\)"/\1/p' "$source/Cargo.toml" | head -n1)
output=$source/target/writegate-image.tar
profile=release
rootfs=
architecture=
while (($#)); do
  case $1 in
    --tag) tag=${2:?--tag needs a value} ;;
    --output) output=${2:?--output needs a value} ;;
    --profile) profile=${2:?--profile needs a value} ;;
    --arch) architecture=${2:?--arch needs a value} ;;
    --rootfs) rootfs=${2:?--rootfs needs a value} ;;
    -h | --help) usage; exit ;;
    *) usage >&2; exit 2 ;;
  esac
  shift 2
done

[[ $tag =~ ^[a-z0-9][a-z0-9._:/-]*:[A-Za-z0-9_][A-Za-z0-9._-]*$ ]] ||
  die "--tag must be like registry.example.com/writegate:0.2.0"
case $(uname -sm) in
  "Linux x86_64") native=amd64 ;;
  "Linux aarch64") native=arm64 ;;
  *) die "this needs Linux on x86_64 or aarch64; elsewhere, use \`docker build .\`" ;;
esac
case ${architecture:=$native} in
  amd64) machine=x86_64 ;;
  arm64) machine=aarch64 ;;
  *) die "--arch must be amd64 or arm64" ;;
esac
target=()
if [[ $architecture != "$native" ]]; then
  target=(--target "$machine-unknown-linux-gnu")
  linker=$machine-linux-gnu-gcc
  command -v "$linker" >/dev/null || die "--arch $architecture needs $linker; install it"
  export "CARGO_TARGET_${machine^^}_UNKNOWN_LINUX_GNU_LINKER=$linker"
fi
# Where Debian and Red Hat keep them. The sidecar uses them if its kubeconfig names no CA.
for roots in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt ""; do
  [[ ! -s $roots ]] || break
done
[[ -n $roots ]] || die "this machine has no CA roots; install the package ca-certificates"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
files=${rootfs:-$scratch/rootfs}
binaries=(writegate writegate-node-lifecycle)
for binary in "${binaries[@]}"; do
  # Only the last step differs from an ordinary build, so the two share all compiled libraries.
  built=$(cargo rustc --manifest-path "$source/Cargo.toml" --locked --profile "$profile" "${target[@]}" \
    --bin "$binary" --message-format json-render-diagnostics \
    -- -C target-feature=+crt-static -C strip=symbols |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
  install -D -m 755 "$built" "$files/$binary"
done
install -D -m 644 "$roots" "$files/etc/ssl/certs/ca-certificates.crt"
[[ -z $rootfs ]] || exit 0

# No times or owners, so that the same binaries give the same digest.
pack() { tar --create --format=ustar --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"; }
pack --file "$scratch/layer.tar" --directory "$files" etc "${binaries[@]}"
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
