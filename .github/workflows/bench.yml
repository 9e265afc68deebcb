# Holds the lab's targets, the absolute ones included, on a runner with hardware KVM.
name: bench

on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: bench

jobs:
  kvm:
    # GitHub's own runners have KVM, though nested. BENCH_RUNNER can name a bare-metal one.
    runs-on: ${{ vars.BENCH_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Require KVM
        run: test -e /dev/kvm && grep -qwE 'vmx|svm' /proc/cpuinfo
      - name: Build
        run: |
          rustup toolchain install 1.95 --profile minimal
          RUSTUP_TOOLCHAIN=1.95 make build
      - name: Set up
        run: sudo target/release/kindling setup --vmm firecracker
      - name: Measure
        run: |
          mkdir report
          sudo target/release/kindling bench --vmm firecracker --check --out report
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report
