# Moves the fleet onto the machine's GPUs:
#   docker compose --file deploy/compose.yaml --file deploy/compose.cuda.yaml up --build
services:
  warmfleet:
    image: warmfleet:0.1.0-cuda
    build:
      target: cuda
    environment:
      WARMFLEET_DEVICE: cuda
      WARMFLEET_WORKERS: ${WARMFLEET_WORKERS:-1}
      WARMFLEET_TENSOR_PARALLEL_SIZE:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
