# The same comparison on two local nodes. Every row ends with the same loss.
name: long-context-small
cluster: {local: 2}
nodes: "{{ cp }}"
ranks_per_node: 1
run: >
  python -m muster_workloads.gpt --arch llama --layers 2 --hidden 64 --heads 2 --device cpu
  --seq {{ seq }} --global-batch 1 --steps 5 --save-every 0
  --cp {{ cp }} --attention {{ method }} {{ switches[ablation] }}
sweep:
  method: [burst, ring, ulysses]
  ablation: [none, no-overlap]
  seq: [1024]
  cp: [2]
exclude: ["ablation != 'none' and method != 'burst'"]
params:
  switches: {none: [], no-overlap: [--no-overlap]}
model: {arch: llama, layers: 2, hidden: 64, heads: 2, vocab: 256, seq: "{{ seq }}", cp: "{{ cp }}", global_batch: 1}
expect:
  max: {loss: 5}  # a model that has learned nothing gives ln(256) = 5.55
