"""The flags of `muster bench collectives` as an experiment's keys, and its table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from muster.cli.benches import shell_words, workload_program
from muster.cli.libraries import node_path
from muster.cli.views.output import print_table
from muster.core.errors import InputError

if TYPE_CHECKING:
    from muster.api import Result

_FIGURES = ("time_us", "algbw_gb_s", "busbw_gb_s", "wrong")


@dataclass(frozen=True)
class Sweep:
    """None leaves a choice to the tool."""

    min_bytes: int | None
    max_bytes: int | None
    factor: int
    iters: int | None
    warmup: int | None
    dtype: str
    check: bool

    @property
    def accelerator_sizes(self) -> tuple[int, int]:
        most = self.max_bytes or max(1 << 30, self.min_bytes or 0)
        return self.min_bytes or min(1024, most), most


def built_in(sweep: Sweep, device: str | None, backend: str | None) -> dict[str, Any]:
    options = {f"--{name.replace('_', '-')}": value for name, value in vars(sweep).items()}
    options |= {"--device": device, "--backend": backend, "--check": None}
    words = [*_given(options), *([] if sweep.check else ["--no-check"])]
    program = workload_program("collectives")
    return {"run": f"{program} --collective {{{{ collective }}}} {shell_words(words)}"}


def nccl_tests(sweep: Sweep, folder: str | None, mpi: bool) -> dict[str, Any]:
    """rccl-tests has the same programs and flags."""
    least, most = sweep.accelerator_sizes
    options = {"-b": least, "-e": most, "-f": sweep.factor, "-n": sweep.iters, "-w": sweep.warmup}
    words = shell_words([*_given(options), "-d", sweep.dtype, "-c", int(sweep.check)])
    program = "{{ collective | replace('all_to_all', 'alltoall') }}_perf"
    program = f"{node_path(folder)}/{program}" if folder else program
    if mpi:
        return {"launcher": "mpi", "run": f"{program} {words} -g 1"}
    return {"launcher": "none", "nodes": 1, "run": f"{program} {words} -g {{{{ ranks_per_node }}}}"}


def hccl_demo(sweep: Sweep, folder: str | None) -> dict[str, Any]:
    if folder is None:
        raise InputError("hccl_demo needs --tool-dir, the folder that has run_hccl_demo.py.")
    if sweep.warmup is not None or sweep.dtype not in ("float", "bfloat16"):
        raise InputError("hccl_demo has no --warmup, and its --dtype is float or bfloat16.")
    if sweep.factor.bit_count() != 1:
        raise InputError("hccl_demo takes only a power of two.", "--factor")
    least, most = sweep.accelerator_sizes
    steps = sweep.factor.bit_length() - 1
    words = ["--size_range", least, most, "--size_range_inc", steps] if least < most else []
    words = [*(words or ["--size", most]), "--loop", sweep.iters or 20, "--data_type", sweep.dtype]
    test = "{{ collective | replace('all_to_all', 'all2all') | replace('sendrecv', 'send_recv') }}"
    return {
        "launcher": "node",
        "run": (
            f'cd {node_path(folder)}\nHCCL_COMM_ID="$MASTER_ADDR:$MASTER_PORT" '
            f'python3 run_hccl_demo.py --test {test} --node_id "$NODE_RANK" '
            "--nranks {{ world_size }} --ranks_per_node {{ ranks_per_node }} "
            + shell_words([*words, *([] if sweep.check else ["--no_correctness"])])
        ),
    }


def print_sizes(result: Result) -> None:
    """A row for each size. Libraries stand side by side, each with its ratio to the first."""
    from muster.results.tables import format_cell, stored_records
    from muster.store.files import Store

    rows: dict[tuple[str, int, int], dict[str, Any]] = {}
    # A library's failed run may have timed another library.
    for run in (run for run in result.runs if run.status == "ok" or "variant" not in run.params):
        for record in stored_records(Store(result.out), run.id):
            if "size_bytes" in record:
                key = run.params["collective"], run.run.repeat, int(record["size_bytes"])
                rows.setdefault(key, {})[str(run.params.get("variant", ""))] = record
    names = list(dict.fromkeys(str(run.params.get("variant", "")) for run in result.runs))
    if len(names) > 1:
        columns = [f"{name} busbw_gb_s" for name in names] + [f"{n}/{names[0]}" for n in names[1:]]
        cells = [_side_by_side([row.get(name, {}) for name in names]) for row in rows.values()]
    else:
        columns = list(_FIGURES)
        cells = [[row[names[0]].get(name) for name in _FIGURES] for row in rows.values()]
    if rows:
        lines = [(key[0], key[2], *figures) for key, figures in zip(rows, cells, strict=True)]
        print_table(
            ["collective", "size_bytes", *columns], [list(map(format_cell, line)) for line in lines]
        )
        click.echo()


def _side_by_side(records: Sequence[dict[str, Any]]) -> list[Any]:
    first, *others = (record.get("algbw_gb_s") for record in records)
    ratios = [f"{other / first:.2f}x" if first and other else None for other in others]
    return [*(record.get("busbw_gb_s") for record in records), *ratios]


def _given(options: dict[str, Any]) -> list[Any]:
    return [word for flag, value in options.items() if value is not None for word in (flag, value)]
