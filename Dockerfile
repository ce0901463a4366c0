# Any Debian or Ubuntu image with Python 3.11 or later, its headers and its venv module.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
# Debian drops a version when it issues the next, so a pinned one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=hdf5,leveldb
WORKDIR /src
COPY . .
# A failed compilation does not fail pip, so the import checks it.
RUN python3 -m venv /opt/dataserver \
    && /opt/dataserver/bin/pip install --no-cache-dir ".[${EXTRAS}]" \
    && /opt/dataserver/bin/python -I -c "import dataserver.native._native" \
    && /opt/dataserver/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
# The cache is open to all so that `--user` can name whoever owns the data.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin dataserver \
    && install -d -o dataserver -g dataserver /run/dataserver \
    && install -d -m 1777 /var/cache/dataserver
COPY --from=build /opt/dataserver /opt/dataserver
ENV PATH=/opt/dataserver/bin:$PATH \
    DATASERVER_CACHE_DIR=/var/cache/dataserver \
    DATASERVER_RUNTIME_DIR=/run/dataserver
USER 10001:10001
ENTRYPOINT ["dataserver"]
CMD ["serve", "/etc/dataserver/config.toml"]
