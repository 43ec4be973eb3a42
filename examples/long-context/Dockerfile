# The three baselines, on a PyTorch of their time. The built-in trainer needs only a stock image.
FROM registry.example.org/nvidia/pytorch:24.07-py3

# Give commits here to keep a result reproducible.
ARG MEGATRON=core_r0.9.0
ARG MEGATRON_DEEPSPEED=main
ARG INTERNEVO=develop

WORKDIR /opt
RUN git clone https://github.com/NVIDIA/Megatron-LM && git -C Megatron-LM checkout "$MEGATRON" \
 && git clone https://github.com/deepspeedai/Megatron-DeepSpeed \
 && git -C Megatron-DeepSpeed checkout "$MEGATRON_DEEPSPEED" \
 && git clone https://github.com/InternLM/InternEvo && git -C InternEvo checkout "$INTERNEVO"
RUN pip install --no-cache-dir deepspeed==0.15.4 transformers==4.44.2 sentencepiece
# Both Megatrons compile helpers inside their own trees when they start.
RUN chmod -R a+rwX /opt/Megatron-LM /opt/Megatron-DeepSpeed
