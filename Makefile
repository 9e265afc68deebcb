# `make demo` and `make test` need Rust, and root or sudo. They install the rest.

export PATH := $(PATH):/usr/sbin:/sbin

.PHONY: demo test build packages lint test-unit test-qemu test-firecracker test-install
.NOTPARALLEL:

demo: build
	scripts/demo

# The rig takes longest and uses one core, so the other suites run beside it.
test: lint test-unit build
	scripts/beside 'scripts/blackbox firecracker' 'scripts/blackbox qemu && scripts/check-install'

packages:
	scripts/install-packages

build: packages
	cargo build --locked --release
	cargo build --locked --release --workspace --example demo

lint: packages
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck --external-sources .ci/run scripts/*

test-unit: packages
	cargo test --locked --release --workspace --exclude kindling-tests

# ONLY=word runs the black-box tests whose names hold that word.
test-qemu test-firecracker: test-%: build
	scripts/blackbox $* $(ONLY)

test-install: packages
	scripts/check-install
