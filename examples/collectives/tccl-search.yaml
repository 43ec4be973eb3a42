# TCCL's own search, which writes the tccl.xml that its library reads. It takes hours.
name: tccl-search
cluster: cluster.yaml
launcher: mpi
nodes: 3
ranks_per_node: 11
params: {root: /scratch/me/tccl-study}
run: "{{ root }}/tccl/tools/build/pathfinder -o {{ run_dir }} -n A"
after:
  - run: python {{ root }}/tccl/tools/scripts/preprocess_xml.py --dir {{ run_dir }} --output {{ root }}/tccl.xml
    on: first
