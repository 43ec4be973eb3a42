# The same test with the built-in GPT, on two local nodes.
name: acceptance-small
cluster: {local: 2}
before:
  - run: python -m this >text.txt && sha256sum text.txt >SHA256SUMS
    on: login
    once: true
  - {run: sha256sum --check --quiet SHA256SUMS, on: each}
run: python -m muster_workloads.gpt --data text.txt --steps 20 --hidden 32 --seq 32 --lr 5e-3
hang_timeout: 5m
reuse: false

metrics:
  profiled_tflops: {from: tflops_per_gpu, file: flops.log}
expect:
  min: {samples_per_s: 1}
  max: {loss: 4.5}  # a model that has learned nothing gives ln(256) = 5.55
