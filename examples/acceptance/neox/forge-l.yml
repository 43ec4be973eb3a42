num_layers: 48
hidden_size: 6144
num_attention_heads: 48
model_parallel_size: 4
train_iters: 10
