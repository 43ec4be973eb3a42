hosts: gpu[01-04].example.org       # four GPUs each; or `slurm: {partition: gpu}`
storage: /scratch/me                # shared
conda: /scratch/me/envs/tccl        # has PyTorch and Apex, for Megatron-LM
# network: {order: paths.json}      # after `muster net path`
