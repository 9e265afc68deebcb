# A workspace for a coding agent: Node, npm and a C toolchain, on top of base's Python and git.
#
#   kindling template build coding --dockerfile examples/coding/Dockerfile \
#       --allow '*' --memory-mib 1024 --warm-up 'node -e 0' --pool 2
FROM base

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential jq nodejs npm pkg-config python3-dev ripgrep \
    && apt-get clean

USER user
WORKDIR /home/user/work
ENV NPM_CONFIG_PREFIX=/home/user/.local \
    PATH=/home/user/.local/bin:$PATH
RUN git config --global user.name agent \
    && git config --global user.email agent@example.com \
    && git config --global init.defaultBranch main
