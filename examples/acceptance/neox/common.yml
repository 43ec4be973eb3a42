# GPT-NeoX's settings for both models. Paths start at the run's folder.
launcher: slurm
deepspeed_slurm: true
data_path: data/tokens_text_document
tokenizer_type: HFTokenizer
vocab_file: data/tokenizer.json
seq_length: 2048
max_position_embeddings: 2048
pos_emb: rotary
pipe_parallel_size: 1
precision: bfloat16
optimizer: {type: Adam, params: {lr: 0.0001}}
zero_optimization: {stage: 1}
train_micro_batch_size_per_gpu: 16
checkpoint_activations: true
eval_iters: 0
log_interval: 1
tensorboard_dir: tensorboard
flops_profiler: {enabled: true, profile_step: 1, output_file: flops.log}
