slurm:
  account: my-project
  partition: gpu
  gpus_per_node: 8
  memory: all
  options: [--exclusive]
  # login: me@login.example.org   # to submit from a laptop
storage: /scratch/my-project/muster  # checkpoints go here
