# From the top of the repository: docker build -f deploy/Dockerfile -t evrm .
# The image manages containers and pods. For guests, install EVRM on the host.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY . /src
RUN python3 -m venv /opt/evrm && /opt/evrm/bin/pip install --no-cache-dir "/src[k8s]"

FROM ${BASE}
COPY --from=build /opt/evrm /opt/evrm
# Whichever user runs it makes a private folder of its own in here.
RUN install -d -m 1777 /var/lib/evrm
ENV PATH=/opt/evrm/bin:$PATH EVRM_STATE_DIR=/var/lib/evrm/state
USER 65532:65532
ENTRYPOINT ["evrm"]
CMD ["run"]
