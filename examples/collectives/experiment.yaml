# Library x collective x nodes x GPUs, with nccl-tests.
name: collectives
cluster: cluster.yaml
launcher: mpi
nodes: "{{ shape.split('x')[0] }}"
ranks_per_node: "{{ shape.split('x')[1] }}"
run: "{{ root }}/nccl-tests/build/{{ program[op] }}_perf -b 1K -e 1G -f 2 -g 1 -w 1 -n {{ iters }} -c 1"
params:
  root: /scratch/me/tccl-study
  iters: 20
  program:
    AllReduce: all_reduce
    Broadcast: broadcast
    Reduce: reduce
    AllGather: all_gather
    ReduceScatter: reduce_scatter
sweep:
  op: [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter]
  shape: [1x2, 1x4, 2x1, 2x2, 2x4, 4x1, 4x2, 4x4]
variants:
  nccl:
    env: {LD_PRELOAD: "{{ root }}/nccl/build/lib/libnccl.so"}
  msccl:
    env:
      LD_PRELOAD: "{{ root }}/msccl/build/lib/libnccl.so"
      NCCL_ALGO: MSCCL,RING,TREE
      MSCCL_XML_FILES: "{{ root }}/plans/{{ op | lower }}.A.{{ nodes }}.{{ ranks_per_node }}.i3.xml"
  tccl:
    env:
      LD_PRELOAD: "{{ root }}/tccl/build/lib/libnccl.so"
      NCCL_ALGO: TCCL,RING
      TCCL_XML_FILE: "{{ root }}/tccl.xml"
setup: ls "$LD_PRELOAD" > /dev/null   # the loader only warns of a missing library
timeout: 20m
