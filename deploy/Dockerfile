# From the repository's root:
#   docker build --file deploy/Dockerfile --target cpu --tag warmfleet:0.1.0-cpu .
#   docker build --file deploy/Dockerfile --target cuda --tag warmfleet:0.1.0-cuda .

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/warmfleet/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    HF_HUB_DISABLE_TELEMETRY=1
# ~/.cache keeps models and compiled kernels. A volume mounted there takes the folder's owner.
RUN useradd --create-home --uid 1000 warmfleet \
    && install --directory --owner warmfleet --group warmfleet /home/warmfleet/.cache \
    && python -m venv /opt/warmfleet
WORKDIR /home/warmfleet
EXPOSE 8000 50051
STOPSIGNAL SIGTERM
ENTRYPOINT ["warmfleet"]
CMD ["serve", "--host", "0.0.0.0"]

# Versions are pinned by constraints.txt, which hadolint does not follow.
FROM base AS build-cpu
WORKDIR /source
COPY constraints.txt .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps \
    --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

# PyTorch's default wheels bring the CUDA libraries; the container runtime brings the driver.
FROM base AS build-cuda
WORKDIR /source
COPY constraints.txt .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[flash-attn-4]"

FROM base AS cuda
# GKE mounts the driver under /usr/local/nvidia, and tells no library path of it.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin
# Triton builds its launcher with a C compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/warmfleet /opt/warmfleet
USER 1000

FROM base AS cpu
COPY --from=build-cpu /opt/warmfleet /opt/warmfleet
USER 1000
