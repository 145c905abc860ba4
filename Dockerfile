# Baton's images. The targets api, preprocess, engine and detok each run one service; the last, full, serves alone.
# For NVIDIA GPUs, build engine or full with --build-arg DEVICE=cuda.
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# A new volume takes the owner and mode of the folder that it covers. Group 0 is what `--user UID` and OpenShift give.
RUN useradd --uid 1000 --gid 0 --no-create-home baton \
    && install -d -o 1000 -g 0 -m 775 /home/baton /data /models /var/lib/baton
WORKDIR /src
COPY deploy/docker/install.sh deploy/docker/
COPY pyproject.toml constraints.txt ./
COPY --chmod=644 deploy/docker/probe.py /usr/local/bin/probe.py

FROM base AS wheel
COPY . .
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh wheel --no-deps --wheel-dir /wheels .

# Each image installs its dependencies before Baton itself, so that a change to the source leaves those layers alone.
# USER lets torch name its cache under a user id that /etc/passwd does not list.
FROM base AS runtime
ENV HOME=/home/baton USER=baton HF_HOME=/data BATON_HOST=0.0.0.0

FROM runtime AS torch-cpu
# Empty takes torch from the same index as everything else.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh torch

FROM runtime AS torch-cuda
# Triton compiles its launchers at run time, against the Python headers that the base image has. torch's wheels bring
# CUDA's libraries and Triton, and the container runtime brings the driver: some put it under /usr/local/nvidia.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# PyPI's build needs driver 580 or later. For an older one, give https://download.pytorch.org/whl/cu126.
ARG TORCH_INDEX=
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh torch

FROM runtime AS api
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh install --group api
RUN --mount=from=wheel,source=/wheels,target=/wheels python -m pip install --no-deps --no-index /wheels/*.whl
USER 1000
WORKDIR /home/baton
ENTRYPOINT ["baton"]
CMD ["api"]

FROM runtime AS preprocess
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh install --group preprocess
RUN --mount=from=wheel,source=/wheels,target=/wheels python -m pip install --no-deps --no-index /wheels/*.whl
USER 1000
WORKDIR /home/baton
ENTRYPOINT ["baton"]
CMD ["preprocess"]

FROM runtime AS detok
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh install --group detok
RUN --mount=from=wheel,source=/wheels,target=/wheels python -m pip install --no-deps --no-index /wheels/*.whl
USER 1000
WORKDIR /home/baton
ENTRYPOINT ["baton"]
CMD ["detok"]

FROM torch-${DEVICE} AS engine
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh install --group engine
RUN --mount=from=wheel,source=/wheels,target=/wheels python -m pip install --no-deps --no-index /wheels/*.whl
USER 1000
WORKDIR /home/baton
ENTRYPOINT ["baton"]
CMD ["engine"]

FROM torch-${DEVICE} AS full
RUN --mount=type=secret,id=ca sh deploy/docker/install.sh install --group full
RUN --mount=from=wheel,source=/wheels,target=/wheels python -m pip install --no-deps --no-index /wheels/*.whl
USER 1000
WORKDIR /home/baton
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=1h CMD ["python", "-IS", "/usr/local/bin/probe.py", "/health"]
ENTRYPOINT ["baton", "serve"]
