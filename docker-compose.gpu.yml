# Runs the engines on NVIDIA GPUs:
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --detach --scale engine=2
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
    ulimits:
      memlock: -1  # for pinned buffers
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
