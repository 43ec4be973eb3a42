# GPT-NeoX on two nodes, as a pass-or-fail test of the machine.
name: acceptance
cluster: cluster.yaml
nodes: 2
params:
  neox: /scratch/forge/gpt-neox
  data: /scratch/forge/data
  torch_index: https://wheels.example.org/rocm
sweep:
  model: [forge-s, forge-l]

before:
  # Only the login node has the internet.
  - run: test -d ~/forge/env || conda create --yes --prefix ~/forge/env python=3.12
    on: login
    activate: false
  - run: |
      pip install torch --index-url {{ torch_index }}
      pip install -r {{ neox }}/requirements/requirements.txt tensorboard
    on: login
    once: true
  - {run: "make -C {{ neox }}/megatron/data", on: login, once: true}
  # Only a compute node has the GPUs to build for.
  - run: cd {{ neox }} && python -c 'from megatron.fused_kernels import load; load()'
    once: true
  - {run: "cd {{ data }} && sha256sum --check --quiet SHA256SUMS", on: each}
  - ln -sfn {{ data }} {{ run_dir }}/data

# deepy.py is DeepSpeed's launcher, and starts the ranks through srun by itself.
launcher: none
run: |
  configs=$PWD/neox
  cd {{ run_dir }}
  python {{ neox }}/deepy.py {{ neox }}/train.py --hostfile {{ hostfile }} \
    --conf_dir "$configs" common.yml {{ model }}.yml
env:
  NCCL_DEBUG: INFO
  NCCL_DEBUG_FILE: "{{ run_dir }}/nccl-%h-%p.txt"
hang_timeout: 15m
reuse: false  # it is the machine that is being tested, so yesterday's result does not count

metrics:
  profiled_tflops: {from: tflops_per_gpu, file: flops.log}
expect:
  min: {tflops_per_gpu: 50}  # a placeholder: take yours from a run on nodes known to be good
