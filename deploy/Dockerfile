# The image of a cluster's head and nodes. From the repository's root:
#   docker build --file deploy/Dockerfile --tag qkvbench .
# It has never been built: docs/cluster.md says what was checked.
FROM python:3.12-slim

# Triton and torch.compile need a compiler at run time. This base image has Python's headers.
# KubeRay's health checks call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml constraints.txt README.md benchmarks.yaml ./
COPY qkvbench qkvbench
COPY dashboard dashboard
COPY orchestrator orchestrator
COPY workers workers
COPY suites suites
# On Linux, torch from PyPI brings CUDA's libraries and Triton. The host supplies the driver,
# which must be of version 580 or later.
RUN pip install --no-cache-dir --constraint constraints.txt ".[adapters,eval,hub,postgres,s3]"

RUN useradd --create-home --uid 1000 qkvbench
USER 1000
WORKDIR /home/qkvbench
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the driver here. Ray, torch and Triton all look for it on this path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["qkvbench", "--help"]
