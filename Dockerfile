# docker build -t stager:local .
FROM python:3.12-slim-bookworm AS build
COPY pyproject.toml README.md LICENSE /source/
COPY stager /source/stager
RUN python -m venv /opt/stager \
    && /opt/stager/bin/pip install --no-cache-dir '/source[parquet]'

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fuse3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/stager /opt/stager
RUN ln -s /opt/stager/bin/stager /usr/local/bin/stager
CMD ["stager", "--help"]
