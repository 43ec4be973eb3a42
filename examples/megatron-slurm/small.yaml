# The same shape in small, TP 2 x PP 2, with the built-in trainer. It runs on two local nodes, or
# on Slurm with -c.
name: megatron-small
cluster: {local: 2}
nodes: 2
ranks_per_node: 2
params: {layers: 2, hidden: 64, heads: 4, seq: 64, tp: 2, pp: 2}
model:
  layers: "{{ layers }}"
  hidden: "{{ hidden }}"
  heads: "{{ heads }}"
  seq: "{{ seq }}"
  vocab: 256
  tp: "{{ tp }}"
  pp: "{{ pp }}"
  global_batch: 4
run: >
  python -m muster_workloads.gpt --device cpu --steps 6 --global-batch 4
  --layers {{ layers }} --hidden {{ hidden }} --heads {{ heads }} --seq {{ seq }}
  --tp {{ tp }} --pp {{ pp }}
expect:
  max: {loss: 5.4}  # a model that has learned nothing gives ln(256) = 5.55
