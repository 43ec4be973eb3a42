"""Train a GPT or a Llama with data, tensor, pipeline and context parallelism."""

from __future__ import annotations

from muster_workloads.startup import importing_torch

with importing_torch():
    from muster_workloads.trainer.loop import Trainer
    from muster_workloads.trainer.settings import parse_arguments
    from muster_workloads.world import join


def main() -> None:
    arguments = parse_arguments()
    with join(arguments.device) as world:
        try:
            Trainer(arguments, world).train()
        except OSError as error:
            if not error.filename:
                raise
            raise SystemExit(f"cannot use {error.filename}: {error.strerror}.") from None


if __name__ == "__main__":
    main()
