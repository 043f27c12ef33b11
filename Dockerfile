# docker build --target cpu --tag shoal:cpu .
# docker build --target cuda --tag shoal:cuda .

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 wget \
    && rm -rf /var/lib/apt/lists/*

FROM base AS source
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv
WORKDIR /src
COPY CMakeLists.txt README.md pyproject.toml requirements.lock ./
COPY k8s/base/cluster/cluster.yaml scripts/install.sh scripts/
COPY shoal shoal
# The manifests must name the Ray that is installed.
RUN grep "rayVersion: $(sed -n 's/^ray==//p' requirements.lock) " scripts/cluster.yaml

FROM source AS cpu-build
RUN TORCH=cpu scripts/install.sh --release /opt/shoal

# These wheels bring CUDA 13 and NCCL. The driver is the node's.
FROM source AS cuda-build
RUN TORCH=cuda scripts/install.sh --release /opt/shoal

FROM base AS runtime
# KubeRay may start a login shell, which resets PATH.
# Without the last file, Ray asks cloud metadata addresses where it runs.
RUN useradd --uid 1000 --create-home shoal \
    && echo 'PATH=/opt/shoal/bin:$PATH' >/etc/profile.d/shoal.sh \
    && echo '{}' >/home/shoal/ray_bootstrap_config.yaml
ENV PATH=/opt/shoal/bin:$PATH \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
WORKDIR /home/shoal
EXPOSE 8000
CMD ["shoal", "--help"]

FROM runtime AS cuda
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-build /opt/shoal /opt/shoal
# GKE mounts the driver in that folder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000

FROM runtime AS cpu
COPY --from=cpu-build /opt/shoal /opt/shoal
USER 1000
