hosts: gpu[01-04].example.org
storage: /scratch/me          # shared, so that every node sees the checkpoints
venv: ~/envs/hf               # has torch, transformers and accelerate
env: {HF_HOME: /scratch/me/huggingface}
pass_env: [HF_TOKEN]          # for gated models; never recorded
