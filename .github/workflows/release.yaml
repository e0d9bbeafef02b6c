name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  prepare:
    runs-on: ubuntu-24.04
    outputs:
      repository: ${{ steps.name.outputs.repository }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: The tag is the package's version
        run: grep -xF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - id: name
        run: echo "repository=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  test:
    needs: prepare
    uses: ./.github/workflows/ci.yaml

  macos:
    needs: prepare
    runs-on: macos-15
    env:
      REPOSITORY: ${{ needs.prepare.outputs.repository }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
      - run: release/compile darwin-amd64 "$REPOSITORY"
      - run: release/compile darwin-arm64 "$REPOSITORY"
      - run: target/compiled/darwin-arm64/failopen inject --strict tests/manifests/operator.yaml > /dev/null
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: macos
          path: target/compiled/darwin-*/failopen
          if-no-files-found: error

  # The dependencies' build scripts run here, so this job may publish and sign nothing.
  build:
    needs: [prepare, macos]
    runs-on: ubuntu-24.04
    container:
      image: rust:1.95-bookworm
      options: --privileged
    env:
      REPOSITORY: ${{ needs.prepare.outputs.repository }}
      PLATFORMS: linux-amd64 linux-arm64 darwin-amd64 darwin-arm64
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/download-artifact@634f93cb2916e3fdff6788551b99b062d0335ce0 # v5.0.0
        with:
          name: macos
          path: target/compiled
      - run: release/build dist "$REPOSITORY" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: release/check dist
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: release
          path: dist
          if-no-files-found: error

  publish:
    needs: [prepare, test, build]
    runs-on: ubuntu-24.04
    permissions:
      attestations: write
      contents: write
      id-token: write
      packages: write
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
      - uses: actions/download-artifact@634f93cb2916e3fdff6788551b99b062d0335ce0 # v5.0.0
        with:
          name: release
          path: dist
      - id: push
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          release/push dist > images
          echo "digest=$(sed -n '1s/.*@//p' images)" >> "$GITHUB_OUTPUT"
      - uses: actions/attest-build-provenance@977bb373ede98d70efdf65b84cb5f73e068dcc2a # v3.0.0
        with:
          subject-checksums: dist/SHA256SUMS
      - uses: actions/attest-build-provenance@977bb373ede98d70efdf65b84cb5f73e068dcc2a # v3.0.0
        with:
          subject-name: ${{ needs.prepare.outputs.repository }}
          subject-digest: ${{ steps.push.outputs.digest }}
          push-to-registry: true
      - run: xargs release/publish dist < images
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
