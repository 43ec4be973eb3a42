# Llama 7B on one very long sequence: the built-in trainer against three baselines.
name: long-context
cluster: cluster.yaml
nodes: "{{ cp // 8 }}"
ranks_per_node: 8
sync: true
container: {image: "long-context:1", mounts: ["/data:/data:ro"]}
run: >
  python -m muster_workloads.gpt --arch llama --layers 32 --hidden 4096 --heads 32 --vocab 32000
  --data {{ data }} --seq {{ seq }} --global-batch 1 --steps {{ steps }} --lr 1e-4 --save-every 0
  --fsdp --cp {{ cp }} --attention {{ method }} --layout striped --recompute sequence
  {{ switches[ablation] }}

sweep:
  method: [burst, ring, ulysses, hybrid]
  ablation: [none, flat-ring, no-overlap, full-recompute, plain-loss]
  seq: [262144, 524288, 1048576]
  cp: [8, 16, 32]
exclude:
  - ablation != 'none' and (method != 'burst' or cp != 32)
  - seq > 32768 * cp

params:
  data: /data/corpus_text_document  # a Megatron .bin/.idx pair
  steps: 5
  switches:
    none: []
    flat-ring: [--no-double-ring]
    no-overlap: [--no-overlap]
    full-recompute: [--keep, 0]
    plain-loss: [--no-fused-loss]
  megatron: >-
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --ffn-hidden-size 11008 --swiglu
    --disable-bias-linear --untie-embeddings-and-output-weights --bf16 --lr 1e-4
    --attention-dropout 0 --hidden-dropout 0 --micro-batch-size 1 --global-batch-size 1
    --tokenizer-type NullTokenizer --vocab-size 31999 --split 1,0,0 --eval-iters 0 --log-interval 1
    --seq-length {{ seq }} --max-position-embeddings {{ seq }} --train-iters {{ steps }}

variants:
  built-in:
    container: {image: "registry.example.org/nvidia/pytorch:25.08-py3", mounts: ["/data:/data:ro"]}
  megatron:
    params: {method: ring, ablation: none}
    env: {CUDA_DEVICE_MAX_CONNECTIONS: 1}
    run: >
      python /opt/Megatron-LM/pretrain_gpt.py {{ megatron | raw }} --context-parallel-size {{ cp }}
      --data-path {{ data }} --data-cache-path {{ run_dir }}/cache --use-distributed-optimizer
      --normalization RMSNorm --position-embedding-type rope --no-create-attention-mask-in-dataloader
      --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
  megatron-deepspeed:
    params: {method: ulysses, ablation: none}
    env: {CUDA_DEVICE_MAX_CONNECTIONS: 1}
    run: >
      python /opt/Megatron-DeepSpeed/pretrain_gpt.py {{ megatron | raw }}
      --ds-sequence-parallel-size {{ cp }} --data-path {{ data }} --data-cache-path {{ run_dir }}/cache
      --normalization rmsnorm --use-rotary-position-embeddings --use-flash-attn-v2
      --deepspeed --deepspeed_config deepspeed.json --zero-stage 3 --no-pipeline-parallel
      --checkpoint-activations --deepspeed-activation-checkpointing
  internevo:
    params: {ablation: none}
    sweep: {method: [ring, hybrid]}  # LoongTrain's double ring, and USP
    env: {CUDA_DEVICE_MAX_CONNECTIONS: 1, SEQ: "{{ seq }}", STEPS: "{{ steps }}", METHOD: "{{ method }}"}
    run: python /opt/InternEvo/train.py --config internevo.py --launcher torch

model: {preset: llama-2-7b, seq: "{{ seq }}", cp: "{{ cp }}", global_batch: 1, zero: 3, recompute: full, gpu: A800}
allow_failure: [gpu-out-of-memory]  # where a method stops fitting is a result
timeout: 2h
hang_timeout: 20m
