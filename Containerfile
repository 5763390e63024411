# docker build -f Containerfile -t tgi-py .                             NVIDIA driver 580 or later
# docker build -f Containerfile -t tgi-py:cuda12 --build-arg CUDA=12 .  NVIDIA driver 525 or later
# docker build -f Containerfile -t tgi-py:cpu --target cpu .            CPUs alone
# Add --build-arg RUN_AS=root for SageMaker, where only root may read the weights.
ARG BASE=python:3.11-slim-bookworm
ARG RUN_AS=1000:1000

FROM ${BASE} AS source
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt
RUN python -m venv /opt/tgi-py
COPY constraints.txt /src/

# torch has a layer of its own, so that a change to tgi-py does not fetch it again.
FROM source AS build-cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN /opt/tgi-py/bin/pip install --index-url "${TORCH_CPU_INDEX}" torch
COPY pyproject.toml README.md /src/
COPY tgi_py /src/tgi_py
RUN /opt/tgi-py/bin/pip install "/src[transformers]" && /opt/tgi-py/bin/pip uninstall --yes triton

# torch's wheels bring CUDA, cuBLAS and NCCL. The container runtime brings the driver.
FROM source AS build-cuda
ARG CUDA=13
# PyPI's torch is the CUDA 13 build.
ARG TORCH_CUDA_12_INDEX=https://download.pytorch.org/whl/cu126
RUN case "${CUDA}" in \
      12) /opt/tgi-py/bin/pip install --index-url "${TORCH_CUDA_12_INDEX}" torch ;; \
      13) /opt/tgi-py/bin/pip install torch ;; \
      *) echo "CUDA is '${CUDA}': pass --build-arg CUDA=12 or CUDA=13" >&2; exit 1 ;; \
    esac
COPY pyproject.toml README.md /src/
COPY tgi_py /src/tgi_py
RUN /opt/tgi-py/bin/pip install "/src[transformers]"

FROM ${BASE} AS runtime
# The base image has no bytecode, and on a read-only root Python could never keep any.
RUN python -m compileall -q -x "/tests?/" /usr/local/lib \
    && useradd --uid 1000 --no-create-home --home-dir /cache tgi \
    && install -d -m 1777 /data /cache
# /data holds models, as in TGI. /cache holds compiled kernels and packed weights, and
# models if /data is read-only.
ENV PATH=/opt/tgi-py/bin:${PATH} \
    PORT=80 \
    HF_HOME=/data \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    USER=tgi
VOLUME ["/data", "/cache", "/tmp"]
EXPOSE 80
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port="true"
ENTRYPOINT ["text-generation-launcher"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/tgi-py /opt/tgi-py
ARG RUN_AS
USER ${RUN_AS}

FROM runtime AS cuda
# Triton compiles its launchers in C.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/tgi-py /opt/tgi-py
# Some Kubernetes hosts mount the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ARG RUN_AS
USER ${RUN_AS}
