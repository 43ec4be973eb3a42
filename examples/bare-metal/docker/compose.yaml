# Muster enters the container through Docker, so it needs no sshd and no keys.
services:
  trainer:
    container_name: trainer
    image: trainer:latest
    build:
      context: .
      args: {BASE_IMAGE: "registry.example.org/gaudi/pytorch:2.6"}
    command: sleep infinity
    init: true
    runtime: habana
    network_mode: host
    ipc: host
    cap_add: [SYS_NICE]
    ulimits: {memlock: -1}
    environment: {HABANA_VISIBLE_DEVICES: all, OMPI_MCA_btl_vader_single_copy_mechanism: none}
    volumes: ["${HOME}/datasets:/datasets:ro"]
