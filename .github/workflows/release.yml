name: Release

on:
  push:
    tags: ["v*"]
  # Builds and tries everything, but publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - { os: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { os: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { os: macos-15, target: aarch64-apple-darwin }
          - { os: macos-15-intel, target: x86_64-apple-darwin }
          - { os: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.os }}
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          rust-toolchain: stable
          args: --release --out dist
      - name: Try the wheel
        run: |
          pip install dist/*.whl
          ckptforge demo
      - name: Check the tag against the version
        if: github.ref_type == 'tag'
        run: test "$(ckptforge --version)" = "ckptforge ${GITHUB_REF_NAME#v}"
      - name: Pack the wheel's binary by itself
        env:
          TARGET: ${{ matrix.target }}
        run: |
          python -m zipfile -e dist/*.whl unpacked
          mkdir "ckptforge-$TARGET"
          install unpacked/*.data/scripts/* "ckptforge-$TARGET"
          cp LICENSE-* README.md "ckptforge-$TARGET"
          tar -czf "dist/ckptforge-$TARGET.tar.gz" "ckptforge-$TARGET"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist

  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum ckptforge-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes ckptforge-* SHA256SUMS
