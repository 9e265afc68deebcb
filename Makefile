# `make demo` and `make test` need Rust, and root or sudo. They install the rest.

export PATH := $(PATH):/usr/sbin:/sbin

# The commit of the last release.
RELEASE = 7da9260

.PHONY: demo test test-all build packages lint test-unit test-qemu test-firecracker test-install
.PHONY: test-planted test-setup test-package test-faults test-bench bench bench-parts deb
.PHONY: image test-upgrade record-release test-fleet test-fleet-faults test-fleet-units test-kubernetes
.NOTPARALLEL:

demo: build
	scripts/demo

# The rig uses one core, so its lane runs beside the QEMU suite's.
test: build
	scripts/fetch-test-tools
	scripts/fetch-engines
	cargo test --locked --release --workspace --test blackbox --no-run
	scripts/rig --prepare
	BRIEF=1 scripts/beside 'scripts/blackbox firecracker && $(MAKE) test-unit test-package lint' \
		'$(MAKE) test-qemu test-fleet test-setup test-bench'

test-all: lint test-unit test-planted test-qemu test-firecracker test-setup test-install test-package test-bench
	$(MAKE) test-fleet test-fleet-faults test-fleet-units test-kubernetes
	scripts/bench qemu --fleet --quick
	$(MAKE) test-upgrade VMM=qemu
	$(MAKE) test-upgrade VMM=firecracker

packages:
	scripts/install-packages

build: packages
	cargo build --locked --release

deb: build
	scripts/build-deb

image: build
	scripts/build-image

lint: packages
	cargo fmt --check
	cargo clippy --locked --release --all-targets -- -D warnings
	shellcheck --external-sources .ci/run scripts/* packaging/postinst packaging/prerm \
		packaging/image/entrypoint presets/docker/start-dockerd
	scripts/lint-python

test-unit: packages
	cargo test --locked --release --config .cargo/unoptimized.toml --workspace --exclude kindling-tests

# ONLY=word runs the black-box tests whose names hold that word.
test-qemu test-firecracker: test-%: build
	scripts/blackbox $* $(ONLY)

# The same tests, through a control with two nodes behind it.
test-fleet: build
	KINDLING_TEST_FLEET=1 scripts/blackbox qemu $(ONLY)

test-fleet-faults: build
	KINDLING_TEST_FLEET_FAULTS=100 scripts/blackbox qemu fleet::faults

test-fleet-units: build
	scripts/check-fleet-units

test-kubernetes: build
	scripts/check-chart
	scripts/check-monitoring
	scripts/check-kubernetes

test-setup: build
	scripts/check-setup

test-install: build
	scripts/check-install

test-package: build
	scripts/check-package

# Shows that the lifecycle's simulation finds bugs.
test-planted: packages
	scripts/plant-bugs

# The long round of fault injection. VMM=firecracker runs it on that.
test-faults: build
	KINDLING_TEST_KILLS=100 scripts/blackbox $(or $(VMM),qemu) lifecycle::faults storage::faults

# The upgrade from the program of RELEASE. VMM=firecracker runs it on that.
test-upgrade: build
	scripts/check-upgrade $(or $(VMM),qemu) $(RELEASE)

# Replaces the fixtures in tests/releases/RELEASE.
record-release: build
	scripts/check-upgrade record $(RELEASE)

# Errors fail this, and times never do.
test-bench: build
	scripts/bench qemu --quick
	scripts/bench-parts --test

# Measures both VMMs, and replaces results/.
bench: build
	scripts/bench qemu
	scripts/bench firecracker
	scripts/bench qemu --storage
	scripts/bench firecracker --storage
	scripts/bench qemu --fleet
	scripts/bench-builds --beside $(RELEASE) > results/builds.txt

bench-parts: build
	scripts/bench-parts --bench
