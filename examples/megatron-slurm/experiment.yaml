# GPT pre-training with Megatron-LM under Singularity or Apptainer: TP 8 x PP 2 on two nodes.
name: megatron
cluster: cluster.yaml
nodes: 2
slurm:
  time: 12h
  signal: TERM@600  # at which --exit-signal-handler saves and leaves
resubmit: 5
params:
  root: /projects/my-project  # holds pytorch.sif, Megatron-LM/ and data/
  layers: 32
  hidden: 4096
  heads: 32
  seq: 2048
  vocab: 32000
  tp: 8
  pp: 2
  micro_batch: 1
  global_batch: 16
  steps: 100
model:
  layers: "{{ layers }}"
  hidden: "{{ hidden }}"
  heads: "{{ heads }}"
  seq: "{{ seq }}"
  vocab: "{{ vocab }}"
  tp: "{{ tp }}"
  pp: "{{ pp }}"
  micro_batch: "{{ micro_batch }}"
  global_batch: "{{ global_batch }}"
  gpu: a100-80gb
container:
  image: "{{ root }}/pytorch.sif"
  mounts: ["{{ root }}"]
workdir: "{{ root }}/Megatron-LM"
env: {CUDA_DEVICE_MAX_CONNECTIONS: 1}
run: >
  python pretrain_gpt.py
  --num-layers {{ layers }} --hidden-size {{ hidden }} --num-attention-heads {{ heads }}
  --seq-length {{ seq }} --max-position-embeddings {{ seq }}
  --tensor-model-parallel-size {{ tp }} --pipeline-model-parallel-size {{ pp }}
  --micro-batch-size {{ micro_batch }} --global-batch-size {{ global_batch }} --fp16
  --tokenizer-type NullTokenizer --vocab-size {{ vocab }}
  --data-path {{ root }}/data/corpus_text_document --split 98,2,0
  --train-iters {{ steps }} --lr 1.5e-4 --min-lr 1e-5 --lr-decay-style cosine
  --lr-warmup-iters {{ steps // 10 }}
  --log-interval 1 --log-throughput --eval-interval 1000 --eval-iters 10
  --save {{ run_dir }} --load {{ run_dir }} --save-interval 500 --exit-signal-handler
