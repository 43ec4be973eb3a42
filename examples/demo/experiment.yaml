# The built-in GPT on two local nodes. Replace `cluster` with your hosts to run it on those.
# It learns to add numbers; give it `--data FILE` to learn a text of yours instead.
name: demo
cluster: {local: 2}
run: >
  python -m muster_workloads.gpt
  --steps {{ steps }} --hidden {{ hidden }} --lr {{ lr }} --global-batch 16
params: {steps: 40}
sweep:
  hidden: [32, 64]
  lr: [1e-3, 5e-3]
expect:
  max: {loss: 4.5}  # a model that has learned nothing gives ln(256) = 5.55
