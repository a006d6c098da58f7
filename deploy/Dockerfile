# From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t rollbook:0.1.0 .
#
# With --build-arg BASE=IMAGE it adds rollbook to an engine's image, which needs Python 3.11 or later with venv.
ARG BASE=python:3.13-slim
FROM ${BASE}

COPY pyproject.toml README.md LICENSE /usr/src/rollbook/
COPY cli /usr/src/rollbook/cli/
COPY discovery /usr/src/rollbook/discovery/
COPY proto /usr/src/rollbook/proto/
COPY watchers /usr/src/rollbook/watchers/

# An environment of its own, so that an engine's packages stay as they are.
RUN python3 -m venv /opt/rollbook \
 && /opt/rollbook/bin/pip install --no-cache-dir /usr/src/rollbook \
 && ln -s /opt/rollbook/bin/rollbook /usr/local/bin/rollbook

# A number, since Kubernetes can't tell from a name that it isn't root.
USER 65534:65534
EXPOSE 7380 7381
ENTRYPOINT ["rollbook"]
CMD ["serve", "--grpc", "0.0.0.0:7380", "--http", "0.0.0.0:7381"]
