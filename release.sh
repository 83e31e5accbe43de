#!/bin/bash
# Builds everything that a release holds, and pushes the image if it is given a repository.
set -euo pipefail

usage() {
  cat <<END
Usage: $0 [--output DIR] [--push REPOSITORY] [--tag TAG] [--arch ARCH,...] [--profile PROFILE] [--skip-advisories]

  --output           an empty or new folder for the files (default: $output)
  --push             push the image there, and make that the chart's image.repository
  --tag              the git tag that is being released, which must be v$version
  --arch             the architectures (default: $architectures)
  --profile          the cargo profile (default: $profile)
  --skip-advisories  do not check security advisories, whose database is fetched from GitHub
END
}
die() { echo "error: $*" >&2; exit 1; }

source=$(dirname "$(readlink -f "$0")")
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$source/Cargo.toml" | head -n1)
output=$source/target/dist
repository=
tag=v$version
architectures=amd64,arm64
profile=release
checks=(advisories licenses sources)
while (($#)); do
  case $1 in
    --output) output=${2:?--output needs a value}; shift ;;
    --push) repository=${2:?--push needs a value}; shift ;;
    --tag) tag=${2:?--tag needs a value}; shift ;;
    --arch) architectures=${2:?--arch needs a value}; shift ;;
    --profile) profile=${2:?--profile needs a value}; shift ;;
    --skip-advisories) checks=(licenses sources) ;;
    -h | --help) usage; exit ;;
    *) usage >&2; exit 2 ;;
  esac
  shift
done

check_inputs() {
  local tool
  for tool in cargo cargo-deny helm jq skopeo syft; do
    command -v "$tool" >/dev/null || die "this needs $tool; docs/contributing.md says where to get it"
  done
  [[ $tag == "v$version" ]] || die "the tag is $tag, but Cargo.toml has version $version"
  [[ $(helm show chart "$source/charts/writegate" | grep -c -x -E "(appV|v)ersion: $version") == 2 ]] ||
    die "Chart.yaml must have $version, as Cargo.toml does, for both version and appVersion"
  [[ -z $repository || $repository =~ ^[a-z0-9][a-z0-9._:-]*(/[a-z0-9._-]+)+$ ]] ||
    die "--push must be like registry.example.com/writegate, in lower case and with no tag"
  mkdir -p "$output"
  [[ -z $(ls -A "$output") ]] || die "$output is not empty; empty it, or pass another --output"
}

# Adds one architecture's image to the OCI layout, and packs the same binaries on their own.
build_architecture() {
  local architecture=$1 folder=$scratch/$1 options=(--profile "$profile")
  # A profile-guided build runs its binaries, which only this machine's architecture allows.
  case "$profile $architecture $(uname -m)" in
    "release amd64 x86_64" | "release arm64 aarch64") options+=(--profile-guided) ;;
  esac
  "$source/build-image.sh" --arch "$architecture" "${options[@]}" --output "$folder/image.tar"
  skopeo copy --quiet "docker-archive:$folder/image.tar" "oci:$layout:$architecture"
  tar --extract --file "$folder/image.tar" --to-stdout layer.tar | tar --extract --directory "$folder"
  cp "$source/LICENSE" "$folder"
  pack --gzip --file "$output/writegate-$version-linux-$architecture.tar.gz" --directory "$folder" \
    LICENSE writegate writegate-node-lifecycle
}

# Replaces the layout's images, each named after its architecture, with one index of them all.
join_images() {
  local name=org.opencontainers.image.ref.name type=application/vnd.oci.image.index.v1+json digest
  jq --arg name "$name" --arg type "$type" '{schemaVersion: 2, mediaType: $type, manifests: [
    .manifests[] | {mediaType, digest, size, platform: {os: "linux", architecture: .annotations[$name]}}
  ]}' "$layout/index.json" >"$scratch/index"
  digest=$(sha256sum <"$scratch/index" | cut -d' ' -f1)
  jq --null-input --arg name "$name" --arg type "$type" --arg digest "sha256:$digest" \
    --arg version "$version" --argjson size "$(wc -c <"$scratch/index")" \
    '{schemaVersion: 2, manifests: [{mediaType: $type, $digest, $size, annotations: {($name): $version}}]}' \
    >"$layout/index.json"
  mv "$scratch/index" "$layout/blobs/sha256/$digest"
  pack --file "$output/writegate-$version-image.tar" --directory "$layout" oci-layout index.json blobs
}

package_chart() {
  cp -r "$source/charts/writegate" "$scratch/chart"
  sed -i "s|^  repository: \"\"|  repository: \"$repository\"|" "$scratch/chart/values.yaml"
  helm package "$scratch/chart" --destination "$output"
}

# Cargo.lock also has the crates of the tests and of other systems, so those are taken out.
list_materials() {
  cargo tree --manifest-path "$source/Cargo.toml" --locked --package writegate --edges normal \
    --target x86_64-unknown-linux-gnu --target aarch64-unknown-linux-gnu \
    --prefix none --format '{p}' | cut -d' ' -f1,2 >"$scratch/linked"
  SYFT_CHECK_FOR_APP_UPDATE=false syft scan --quiet "file:$source/Cargo.lock" --output cyclonedx-json \
    --source-name writegate --source-version "$version" |
    jq --rawfile linked "$scratch/linked" '($linked | split("\n")) as $linked
      | .components |= map(select("\(.name) v\(.version)" | IN($linked[])))
      | del(.dependencies)' >"$output/writegate-$version.cdx.json"
}

# No times or owners, so that the same files give the same archive.
pack() { tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"; }

check_inputs
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
layout=$scratch/layout

cargo-deny --manifest-path "$source/Cargo.toml" --locked check "${checks[@]}"
for architecture in ${architectures//,/ }; do
  build_architecture "$architecture"
done
join_images
package_chart
list_materials
(cd "$output" && sha256sum writegate-* >SHA256SUMS)
if [[ -n $repository ]]; then
  skopeo copy --all --preserve-digests "oci:$layout:$version" "docker://$repository:$version"
fi
echo "writegate $version is in $output"
