# The built-in GPT in the container that `muster compose up -f small` leaves running.
name: bare-metal-small
cluster: {hosts: localhost}
workdir: "~"
container: {name: trainer}
run: python -m muster_workloads.gpt --steps {{ steps }}
params: {steps: 10}
env: {OMP_NUM_THREADS: 1}
expect:
  max: {loss: 5.5}  # a model that has learned nothing gives ln(256) = 5.55
