# The image for `vitscale submit --container`. See docs/cluster.md.
# PyTorch's wheels bring CUDA and NCCL, and the container runtime brings the node's driver.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE

# torch.compile needs a C++ compiler. Without the RDMA libraries, NCCL falls back to TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        g++ libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/vitscale
RUN python3 -m pip install --no-cache-dir /tmp/vitscale \
    && rm -rf /tmp/vitscale \
    && python3 -m vitscale --version

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["vitscale", "--help"]
