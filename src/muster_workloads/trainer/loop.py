"""The training loop."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from muster_workloads.figures import format_line, format_result, peak_memory_gib, peak_tflops
from muster_workloads.options import choose_compiling, choose_dtype, context_parallel
from muster_workloads.tfevents import EventFile
from muster_workloads.trainer.build import build
from muster_workloads.trainer.checkpoints import Checkpoints
from muster_workloads.trainer.data import Batch, Corpus
from muster_workloads.trainer.flops_log import write_flops_log
from muster_workloads.trainer.laps import Laps
from muster_workloads.trainer.mesh import Mesh
from muster_workloads.trainer.model import PipelineStage
from muster_workloads.trainer.optimizer import Optimizer
from muster_workloads.trainer.passes import Accumulation, Pipeline
from muster_workloads.trainer.shape import Shape
from muster_workloads.trainer.warning import UNFINISHED, SignalListener
from muster_workloads.upload import upload
from muster_workloads.world import World

# With the shape, these decide the losses. The layout does not, and may change at a resume.
_RECIPE = ("global_batch", "seed", "lr", "warmup", "window", "documents")
_INCIDENTAL: tuple[str, ...] = (
    "out",
    "save_on",
    "save_every",
    "profile",
    "peak_tflops",
    "attention_flops",
)
_INCIDENTAL += ("compile", "offload_optimizer")


class Trainer:
    def __init__(self, arguments: argparse.Namespace, world: World) -> None:
        self._given = given = arguments
        self._world = world
        self._warning = SignalListener(given.save_on) if given.checkpoints or given.out else None
        self._corpus = Corpus(given.data, given.seq, given.seed, given.vocab)
        sizes = {field.name: getattr(given, field.name) for field in dataclasses.fields(Shape)}
        sizes["vocab"] = self._corpus.vocab
        self._shape = shape = Shape(**sizes)
        self._mesh = mesh = Mesh(given, world)
        self._dtype = dtype = choose_dtype(given.dtype, world.device)
        numbers = given.micro_batch * given.seq // given.cp * given.hidden
        compiled = choose_compiling(given.compile, world.device, numbers)
        self._context = context_parallel(given, given.cp, given.tp, compiled)
        self.stage = PipelineStage(shape, mesh, self._context, given, dtype)
        model = build(self.stage, shape, mesh, given, dtype)
        self._ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        self._optimizer = Optimizer(self.stage, mesh, given.offload_optimizer)
        self._rows = given.global_batch // given.dp
        self._passes: Accumulation | Pipeline = Accumulation(model, mesh, given.micro_batch)
        if mesh.pp > 1:
            size = (given.micro_batch, given.seq // given.cp, given.hidden)
            between = torch.zeros(size, dtype=dtype, device=world.device, requires_grad=True)
            tied = None if shape.llama else self.stage.tokens
            self._passes = Pipeline(model, mesh, self._rows // given.micro_batch, between, tied)
        counts = world.gather([self._optimizer.parameters_of_stage], torch.int64)
        self.parameters = int(sum(row[0] for row in counts)) // (mesh.data * mesh.tp)
        per_token = shape.flops_per_token(given.attention_flops == "causal", given.window)
        self.flops = per_token * given.global_batch * given.seq / world.size
        self._peak = given.peak_tflops or peak_tflops(world.device, dtype)
        self._laps = Laps(world, exact=False)

    def train(self) -> None:
        given, world = self._given, self._world
        self._introduce()
        checkpoints = self._checkpoints()
        done, line = 0, ""
        if checkpoints:
            done, line = checkpoints.resume(self._optimizer.state(), given.steps)
        if done:
            self._optimizer.take_loaded()
        if done == given.steps:
            self._say(line)
        elif done and self._ddp and self._mesh.data > 2:
            # DDP regroups gradients after its first pass, which changes how their sums round.
            self.gradients(done + 1)
        out = Path(given.out) if given.out and world.rank == 0 else None
        events = EventFile(out / "tensorboard", done + 1) if out else None
        for step in range(done + 1, given.steps + 1):
            with self._profiler(step):
                figures, save, warned = self._step(step, checkpoints)
            line = format_line(step, given.steps, figures)
            self._say(line)
            if events:
                events.add(step, figures)
            if out and step == given.steps:
                counts = (self._optimizer.parameters_of_rank, self.parameters)
                laps = self._laps.seconds()
                write_flops_log(out / "flops.log", given, step, counts, self.flops, laps)
            if checkpoints and (save or warned):
                checkpoints.save(self._optimizer.state(), step, line)
                if self._warning and warned and step < given.steps:
                    self._say(f"stopped by {self._warning.name} with steps left to do")
                    world.gather([0])  # a rank that left now would get rank 0 killed
                    raise SystemExit(UNFINISHED)

    def gradients(self, step: int) -> Tensor:
        """Leaves the step's gradients in `stage`, and returns this rank's loss."""
        first = self._mesh.replica * self._rows
        whole = self._corpus.batch(step, range(first, first + self._rows), self._given.documents)
        tokens, targets = (
            upload(self._context.shard(part, 1), self._world.device) for part in whole[:2]
        )
        self._optimizer.clear()
        self._laps.end("data")
        loss = self._passes.run(Batch(tokens, targets, whole.documents), self._laps.end)
        self.stage.arithmetic.cast.forget()
        return loss

    def _step(
        self, step: int, checkpoints: Checkpoints | None
    ) -> tuple[dict[str, float], bool, bool]:
        """The step's figures, whether a save is due, and whether any rank has had the warning."""
        given, world = self._given, self._world
        self._laps = Laps(world, exact=step == given.steps)
        loss = self.gradients(step)
        rate = given.lr * min(1, step / max(1, given.warmup))
        norm = self._optimizer.step(step, rate)
        due = bool(checkpoints and checkpoints.due(step, given.steps))
        warned = bool(self._warning and self._warning.heard)
        # This is the step's only wait for the device.
        rows = world.gather([peak_memory_gib(world.device), due, warned], more=[loss, norm])
        memory, dues, warnings, losses, norms = zip(*rows, strict=True)
        self._laps.end("step")
        seconds = sum(self._laps.seconds().values())
        tflops = self.flops / seconds / 1e12
        figures = {
            "loss": sum(losses) / (self._mesh.data * self._mesh.tp),
            "step_time_ms": seconds * 1e3,
            "tokens_per_s": given.global_batch * given.seq / seconds,
            "samples_per_s": given.global_batch / seconds,
            "tflops_per_gpu": tflops,
            **({"mfu": 100 * tflops / self._peak} if self._peak else {}),
            "memory_gib": max(memory),
            "grad_norm": norms[0],
            "learning_rate": rate,
        }
        return figures, bool(dues[0]), any(warnings)

    def _introduce(self) -> None:
        given, world = self._given, self._world
        name = "Llama" if self._shape.llama else "GPT"
        sizes = f"{self.parameters:,} parameters on {world.size} ranks, over {world.backend}"
        layout = f"dp {given.dp}, tp {given.tp}, pp {given.pp}, cp {given.cp}"
        self._say(f"{name} of {sizes} ({layout}, {str(self._dtype).removeprefix('torch.')})")
        self._say(format_result({"parameters": self.parameters}))

    def _checkpoints(self) -> Checkpoints | None:
        given = self._given
        if given.checkpoints:
            folder = Path(given.checkpoints)
        elif given.out:
            # One job may train several times, so each command has a folder of its own.
            command = sorted(item for item in vars(given).items() if item[0] not in _INCIDENTAL)
            name = hashlib.sha256(repr((command, self._corpus.tokens)).encode()).hexdigest()[:8]
            folder = Path(given.out, "checkpoints", name)
        else:
            return None
        settings = dataclasses.asdict(self._shape) | {n: getattr(given, n) for n in _RECIPE}
        settings["data of length"] = self._corpus.tokens
        size = 12 * self.parameters
        layout = {name: getattr(given, name) for name in ("dp", "tp", "pp", "cp", "fsdp")}
        return Checkpoints(folder, settings, layout, given.save_every, size, self._world, self._say)

    @contextlib.contextmanager
    def _profiler(self, step: int) -> Iterator[None]:
        if step != self._given.profile:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        Path(self._given.out).mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(f"{self._given.out}/trace-rank-{self._world.rank}.json")

    def _say(self, line: str) -> None:
        if self._world.rank == 0:
            print(line, flush=True)
