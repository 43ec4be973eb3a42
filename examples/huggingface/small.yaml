name: small
cluster: {local: 2}
ranks_per_node: 1
run: >-
  python train.py --model tiny.json --data train.py --seq 32
  --output_dir {{ run_dir }} --learning_rate 1e-2 --use_cpu --ddp_backend gloo
  --per_device_train_batch_size 4 --max_steps 20 --logging_steps 5
expect: {max: {loss: 4}}      # it starts near 6
