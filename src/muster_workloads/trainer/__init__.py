"""The trainer behind `python -m muster_workloads.gpt`.

DTensor, FSDP, pipelining and checkpointing are slow to import, so each is imported when needed.
"""
