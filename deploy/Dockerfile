# From the top of the repository: docker build -f deploy/Dockerfile -t rollwatch .
# Not the slim image, since this one has the compiler for the worker's hot path.
FROM python:3.12.11-bookworm AS build
WORKDIR /src
COPY pyproject.toml hatch_build.py pytest_rollwatch.py README.md ./
COPY schemas schemas
COPY monitor monitor
RUN python -m venv /opt/rollwatch && /opt/rollwatch/bin/pip install --no-cache-dir '.[msk]'
# Where compiling fails, the install goes on without it. The image should not.
RUN ls /opt/rollwatch/lib/python*/site-packages/monitor/engine/engine.*.so

FROM python:3.12.11-slim-bookworm
COPY --from=build /opt/rollwatch /opt/rollwatch
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/rollwatch rollwatch
ENV PATH=/opt/rollwatch/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
WORKDIR /var/lib/rollwatch
ENTRYPOINT ["rollwatch"]
CMD ["--help"]
