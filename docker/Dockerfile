# An image that has the jobs' packages, so that nothing is installed when a job starts. From the repository's root:
#
#   docker build -f docker/Dockerfile -t REGISTRY/launcher:1 .
#
# BASE needs Python 3.11 or newer as python3. EXTRAS is `train`, or `all` for every stage.
ARG BASE=pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
FROM ${BASE}
ARG EXTRAS=train

# git is for git.*; Triton and DeepSpeed compile code as they run.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates g++ git \
    && rm -rf /var/lib/apt/lists/*

# Only the dependencies: the launcher's own code travels with each run. The base's torch stays, since its
# CUDA and network libraries were built for it.
COPY pyproject.toml constraints.txt docker/requirements.py /opt/launcher/
RUN cd /opt/launcher \
    && python3 requirements.py pyproject.toml "${EXTRAS}" >requirements.txt \
    && sed -i '/^torch==/d' constraints.txt \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir -c constraints.txt -r requirements.txt
