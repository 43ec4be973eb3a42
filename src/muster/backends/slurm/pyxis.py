"""What srun needs to start its tasks in Pyxis containers."""

from __future__ import annotations

import re

from muster.core.container import enroot_name
from muster.core.defaults import Default, Defaults
from muster.core.shell import quote
from muster.launch.containers import flags
from muster.launch.defaults import still_open
from muster.launch.processes import Launch

TRIAL = "srun --help | grep -e --container-image || exit 127"
VARIABLES = ("NVIDIA_", "MELLANOX_", "ENROOT_", "PYXIS_", "EDF_")  # how those that it reads begin
_BY_HOOK = ("/dev/gdrdrv", "/dev/nvidia")  # Enroot brings these devices itself
_NVIDIA = {
    "NVIDIA_VISIBLE_DEVICES": Default("all", "on NVIDIA's nodes, or Enroot's hook gives no GPU"),
    "NVIDIA_DRIVER_CAPABILITIES": Default(
        "compute,utility,video", "on NVIDIA's nodes, for libcuda; NGC's DALI needs `video`"
    ),
}


def srun_flags(launch: Launch) -> str:
    """One step serves all nodes, so the first node's paths must hold for them all."""
    container, image = flags.container_of(launch), flags.image_of(launch, 0)
    devices = [d for d in flags.engine_of(launch, 0).devices if not d.startswith(_BY_HOOK)]
    mounts = flags.mounts(launch, 0, [launch.placement.private, *devices])
    if odd := [m.source for m in mounts if re.search("[:,]", m.source + m.target)]:
        raise ValueError(f'Pyxis cannot mount {odd[0]}, since it has a ":" or a ",".')
    listed = ",".join(f"{m.source}:{m.target}" + ":ro" * m.read_only for m in mounts)
    if container.is_definition:
        words = [f"--environment={image}"]
    else:
        is_file = container.is_file or launch.placement.image_file
        words = [f"--container-image={image if is_file else enroot_name(image)}"]
    words += [f"--container-mounts={listed}"]
    words += ["--no-container-mount-home", "--no-container-remap-root"]
    return flags.join([*words, *flags.options(launch, 0)])


def gpu_defaults(launch: Launch) -> Defaults:
    """For srun's own environment, where Enroot's hooks read them."""
    engine = launch.placement.nodes[0].engine
    may_be_nvidia = not engine or engine.vendor == "nvidia"
    return still_open(_NVIDIA, launch.run.environment, "") if may_be_nvidia else {}


def applied(launch: Launch, defaults: Defaults) -> list[str]:
    """srun's environment beats the site's files and the image, so those are read first."""
    if not defaults:
        return []
    image = quote(flags.image_of(launch, 0))
    is_definition = flags.container_of(launch).is_definition
    own = f"cat {image}" if is_definition else f"unsquashfs -cat {image} etc/environment"
    chosen = f"cat /etc/enroot/environ.d/*.env ~/.config/enroot/environ.d/*.env; {own}"
    return [
        f"muster_chosen=$({{ {chosen}; }} 2>/dev/null | grep -v '^ *#') || true",
        *(
            f'case $muster_chosen in *{name}*) ;; *) export {name}="${{{name}-{one.value}}}";; esac'
            for name, one in defaults.items()
        ),
    ]
