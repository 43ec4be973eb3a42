# Library x model x tensor-parallel size, with Megatron-LM 23.05.
name: training
cluster: cluster.yaml
nodes: 3
ranks_per_node: 4
workdir: "{{ root }}/Megatron-LM"
run: >-
  python pretrain_{{ model }}{{ suffix }}.py {{ flags[model] | raw }}
  --hidden-size 2064 --num-attention-heads 24 --max-position-embeddings 1024
  --tensor-model-parallel-size {{ tp_degree }} --sequence-parallel --fp16
  --micro-batch-size 2 --global-batch-size {{ 40 * world_size }} --lr 1.5e-4
  --train-iters 12 --log-interval 3 --eval-iters 0 --split 949,50,1
params:
  root: /scratch/me/tccl-study
  suffix: ""
  flags:
    gpt: >-
      --num-layers 24 --seq-length 1024 --data-path ../data/wikitext_text_document
      --vocab-file ../data/gpt2-vocab.json --merge-file ../data/gpt2-merges.txt
    bert: >-
      --num-layers 24 --seq-length 1024 --data-path ../data/wikitext_text_sentence
      --vocab-file ../data/bert-vocab.txt
    t5: >-
      --encoder-num-layers 12 --decoder-num-layers 12 --encoder-seq-length 512
      --decoder-seq-length 512 --vocab-extra-ids 100 --data-path ../data/wikitext_text_sentence
      --vocab-file ../data/bert-vocab.txt
sweep:
  model: [bert, gpt, t5]
  tp_degree: [1, 2, 4]
env: {CUDA_DEVICE_MAX_CONNECTIONS: 1}
variants:
  nccl:
    env: {LD_PRELOAD: "{{ root }}/nccl/build/lib/libnccl.so"}
  msccl:
    params: {suffix: _msccl}          # the artifact's scripts that load MSCCL's plans
    env:
      LD_PRELOAD: "{{ root }}/msccl/build/lib/libnccl.so"
      NCCL_ALGO: MSCCL,RING,TREE
      XML_DIR: "{{ root }}/plans"
  tccl:
    env:
      LD_PRELOAD: "{{ root }}/tccl/build/lib/libnccl.so"
      NCCL_ALGO: TCCL,RING
      TCCL_XML_FILE: "{{ root }}/tccl.xml"
setup: ls "$LD_PRELOAD" > /dev/null   # the loader only warns of a missing library
metrics:
  step_time_ms: {reduce: last}        # as in the paper's table
hang_timeout: 20m
