# For any machine with Docker. Any image with PyTorch will do.
services:
  trainer:
    container_name: trainer
    image: pytorch/pytorch:latest
    command: sleep infinity
    stop_signal: SIGKILL
    network_mode: host
