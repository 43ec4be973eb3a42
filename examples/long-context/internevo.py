"""InternEvo's own Llama configuration, changed to this experiment's sizes. It makes up its data."""

import os
import runpy

base = runpy.run_path("/opt/InternEvo/configs/7B_llama2.py")
base = {name: value for name, value in base.items() if not name.startswith("__")}
ranks, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
steps, hybrid = int(os.environ["STEPS"]), os.environ["METHOD"] == "hybrid"

base["SEQ_LEN"] = int(os.environ["SEQ"])
base["data"].update(seq_len=base["SEQ_LEN"], micro_num=1, total_steps=steps)
base["data"].update(use_packed_dataset=False, fixed_random_dataset_seqlen=True)
base["lr_scheduler"].update(total_steps=steps)
base["model"].update(checkpoint=True, num_kv_attention_heads=32, mlp_ratio=11008 / 4096)
base["parallel"].update(
    zero1={"size": -1},
    tensor={"size": ranks, "mode": "isp"},
    weight={"size": ranks, "overlap": True},
    sequence_2D={
        "enable": True,
        "head_size": per_node if hybrid else 1,
        "context_size": ranks // per_node if hybrid else ranks,
        "window_size": 1 if hybrid else per_node,
        "device_placement_strategy": {"head_first": True, "interleaved": False},
    },
)
globals().update(base)
