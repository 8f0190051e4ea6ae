# Leadout on an NVIDIA GPU with CUDA 13, for aarch64 (DGX Spark) or x86-64. See docs/gpu.md.
# This image has not yet been built or run.
#
# PyTorch's wheels bring the CUDA libraries and Triton its assembler, and the NVIDIA Container
# Toolkit mounts the driver, so no CUDA base image is needed.
FROM python:3.12-slim

# For the CPU kernels, and for the launcher that Triton builds when it first runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cu130 "torch>=2.11"

COPY CMakeLists.txt LICENSE README.md pyproject.toml /tmp/leadout/
COPY csrc /tmp/leadout/csrc
COPY src /tmp/leadout/src
RUN pip install --no-cache-dir /tmp/leadout && rm -rf /tmp/leadout

# Models and compiled kernels both stay in the one folder that is worth mounting.
ENV TRITON_CACHE_DIR=/root/.cache/triton \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["leadout"]
CMD ["--help"]
