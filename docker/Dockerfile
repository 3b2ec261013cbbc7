# An image that has the jobs' packages, so that nothing is installed when a job starts. From the repository's root:
#
#   docker build -f docker/Dockerfile -t REGISTRY/launcher:1 .
#
# BASE needs apt, and Python 3.11 or newer as python3. The devel image has nvcc, with which DeepSpeed compiles its
# own optimisers, and libcudart.so, which the EFA plug-in loads. EXTRAS is `train`, or `all` for every stage.
# An empty EFA_VERSION leaves EFA out: for other clouds, or for a base that has it.
ARG BASE=pytorch/pytorch:2.13.0-cuda13.0-cudnn9-devel
FROM ${BASE}
ARG EXTRAS=train
ARG EFA_VERSION=1.47.0

# git is for git.*; Triton and DeepSpeed compile code as they run.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates curl g++ git \
    && rm -rf /var/lib/apt/lists/*

# AWS's installer brings libfabric and aws-ofi-nccl, NCCL's plug-in. The kernel module is the host's.
# The last step fails the build if the plug-in is missing, since NCCL would fall back to TCP in silence.
RUN if [ -n "${EFA_VERSION}" ]; then \
        curl -fsSL -o /tmp/efa.tar.gz "https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_VERSION}.tar.gz" \
        && tar -xzf /tmp/efa.tar.gz -C /tmp \
        && apt-get update \
        && (cd /tmp/aws-efa-installer \
            && DEBIAN_FRONTEND=noninteractive ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify) \
        && rm -rf /tmp/efa.tar.gz /tmp/aws-efa-installer /var/lib/apt/lists/* \
        && find /opt/amazon/ofi-nccl -name 'libnccl-net*.so' -printf '%h\n' >/etc/ld.so.conf.d/launcher-efa.conf \
        && ldconfig \
        && test -s /etc/ld.so.conf.d/launcher-efa.conf; \
    fi

# Only the dependencies: the launcher's own code travels with each run. The base's torch stays, since its
# CUDA and network libraries were built for it.
COPY pyproject.toml constraints.txt docker/requirements.py /opt/launcher/
RUN cd /opt/launcher \
    && python3 requirements.py pyproject.toml "${EXTRAS}" >requirements.txt \
    && sed -i '/^torch==/d' constraints.txt \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir -c constraints.txt -r requirements.txt

# With --build-arg VLLM_VERSION=0.30.0, /opt/vllm/bin/python has vLLM, which pins other libraries than ours.
ARG VLLM_VERSION=
RUN if [ -n "${VLLM_VERSION}" ]; then \
        python3 -m uv venv /opt/vllm \
        && python3 -m uv pip install --no-cache --python /opt/vllm/bin/python "vllm==${VLLM_VERSION}"; \
    fi
