num_layers: 24
hidden_size: 2064
num_attention_heads: 24
model_parallel_size: 1
train_iters: 30
