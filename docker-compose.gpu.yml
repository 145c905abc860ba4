# Runs the engines on NVIDIA GPUs:
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --detach --scale engine=2
#
# The default build of torch needs driver 580 or later. TORCH_INDEX picks another; see docs/guides/docker.md.
# Each engine takes as many GPUs as BATON_TENSOR_PARALLEL_SIZE times BATON_PIPELINE_PARALLEL_SIZE.
services:
  engine:
    image: baton-engine:cuda
    pull_policy: never  # It is built here.
    build:
      args:
        DEVICE: cuda
    environment:
      # Compose gives every replica the same devices, so each engine locks the ones that it takes.
      BATON_GPU_CLAIMS: /var/lib/baton/gpus
      CUDA_VISIBLE_DEVICES:
      BATON_TENSOR_PARALLEL_SIZE:
      BATON_PIPELINE_PARALLEL_SIZE:
      BATON_ENABLE_EXPERT_PARALLEL:
    shm_size: 16gb  # NCCL's buffers between an engine's ranks; only what is used takes memory
    ulimits:
      memlock: -1  # for pinned buffers
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
