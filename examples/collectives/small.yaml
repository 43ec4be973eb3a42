# The same study with gloo on CPUs. Two settings of gloo stand for the libraries.
name: small
cluster: {local: 2}
nodes: "{{ shape.split('x')[0] }}"
ranks_per_node: "{{ shape.split('x')[1] }}"
run: python -m muster_workloads.collectives --collective {{ op }} -b 64K -e 1M -f 4
sweep:
  op: [all_reduce, all_gather]
  shape: [2x1]
variants:
  gloo: {}
  checked: {env: {TORCH_DISTRIBUTED_DEBUG: DETAIL}}   # compares the ranks' calls each time
