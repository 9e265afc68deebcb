# Docker's engine, with its command line, buildx and Compose.
ARG BASE=base
FROM $BASE
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        docker-buildx docker-cli docker-compose docker.io kmod \
    && apt-get clean \
    && usermod --append --groups docker user
COPY --chmod=755 start-dockerd /usr/local/bin/
