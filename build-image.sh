#!/bin/bash
# Builds the writegate image, two static binaries and this machine's CA roots, without Docker.
set -euo pipefail

usage() {
  cat <<END
Usage: $0 [--tag NAME:TAG] [--output FILE] [--profile PROFILE] [--profile-guided] [--arch ARCH] [--rootfs DIR]

  --tag             the image's name (default: $tag)
  --output          the archive, in the format of \`docker save\` (default: $output)
  --profile         the cargo profile (default: $profile)
  --profile-guided  build twice, and optimise for what the first build runs most. Needs llvm-profdata
  --arch            amd64 or arm64 (default: this machine's). Another needs its Rust target and its gcc
  --rootfs          put the image's files into DIR, and make no archive
END
}
die() { echo "error: $*" >&2; exit 1; }

source=$(dirname "$(readlink -f "$0")")
tag=localhost/writegate:$(sed -n 's/^version = "\(.*\)"/\1/p' "$source/Cargo.toml" | head -n1)
output=$source/target/writegate-image.tar
profile=release
is_guided=false
rootfs=
architecture=
while (($#)); do
  case $1 in
    --tag) tag=${2:?--tag needs a value}; shift ;;
    --output) output=${2:?--output needs a value}; shift ;;
    --profile) profile=${2:?--profile needs a value}; shift ;;
    --profile-guided) is_guided=true ;;
    --arch) architecture=${2:?--arch needs a value}; shift ;;
    --rootfs) rootfs=${2:?--rootfs needs a value}; shift ;;
    -h | --help) usage; exit ;;
    *) usage >&2; exit 2 ;;
  esac
  shift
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

if $is_guided; then
  [[ $profile == release && $architecture == "$native" ]] ||
    die "--profile-guided builds only the release profile, for this machine's architecture"
  llvm=$(rustc --version --verbose | sed -n 's/^LLVM version: \([0-9]*\).*/\1/p')
  # rustup puts its LLVM tools beside the standard library.
  PATH=$(rustc --print target-libdir)/../bin:$PATH
  [[ $(llvm-profdata --version 2>&1) == *"LLVM version $llvm."* ]] ||
    die "--profile-guided needs llvm-profdata of LLVM $llvm; run \`rustup component add llvm-tools\`"
fi

binaries=(writegate writegate-node-lifecycle)
build_binaries() {
  local folder=$1 binary built
  for binary in "${binaries[@]}"; do
    # Only the last step differs from an ordinary build, so the two share all compiled libraries.
    built=$(cargo rustc --manifest-path "$source/Cargo.toml" --locked --profile "$profile" "${target[@]}" \
      --bin "$binary" --message-format json-render-diagnostics \
      -- -C target-feature=+crt-static -C strip=symbols |
      sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
    install -D -m 755 "$built" "$folder/$binary"
  done
}

build_guided_binaries() {
  local folder=$1 counts=$scratch/counts
  profile=guided
  RUSTFLAGS="${RUSTFLAGS:-} -C profile-generate=$counts" build_binaries "$scratch/instrumented"
  # The crates' build scripts were instrumented too, and have left their counts.
  rm -rf "$counts"
  LAB_WRITEGATE=$scratch/instrumented/writegate \
    cargo bench --manifest-path "$source/Cargo.toml" --locked --profile dev --bench training
  llvm-profdata merge --output "$counts.profdata" "$counts"
  RUSTFLAGS="${RUSTFLAGS:-} -C profile-use=$counts.profdata" build_binaries "$folder"
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
files=${rootfs:-$scratch/rootfs}
if $is_guided; then
  build_guided_binaries "$files"
else
  build_binaries "$files"
fi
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
