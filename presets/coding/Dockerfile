# A workspace for a coding agent: a C toolchain and Node, beside base's Python, pip, venv and git.
ARG BASE=base
FROM $BASE
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential nodejs npm pkg-config python3-dev python3-pip python3-venv ripgrep \
    && apt-get clean
