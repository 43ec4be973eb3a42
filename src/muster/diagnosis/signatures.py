"""What failures look like in a log: a table, and the search through it.

The first row that matches decides, so a specific row stands before a general one.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from muster.core.nodes import FAILED
from muster.diagnosis import mpi

TRACEBACK = "Traceback (most recent call last)"
# Exceptions that do not say why, and the lines above them that do.
VAGUE = re.compile(
    r"[NR]CCL (?:[Ee]rror|failure|operation)|nccl\w+Error|worker \(pid.{1,200} exited unexpectedly"
    r"|The actor died unexpectedly|WorkerCrashedError"
)
REASON = re.compile(
    r"NCCL WARN|Unexpected bus error|is killed by signal|memory pressure|unable to (write|allocate)"
)


@dataclass(frozen=True)
class Signature:
    name: str
    cause: str
    pattern: str
    advice: str
    echo: bool = False  # a healthy rank prints it because another has gone or stalled
    stated: bool = False  # an echo that is the cause itself, where no rank failed before it


_HARDWARE = "Run `muster check` on that host, and leave it out until its GPU is reset or replaced."
_INTERFACE = "Leave the interface to Muster, or see `muster net env` for each host's own."
_OTHER_LOGS = "Another rank went first. Read the logs of the ranks that did not say this."
_ONE_LAUNCHER = "Start one launcher on each node, or let Muster start the ranks."
_TRUST = (
    "If the job logs in to other nodes, as its own mpirun or pdsh does, "
    "set `prepare: {trust: true}` and run `muster setup ssh`."
)

# fmt: off
SIGNATURES = (
    Signature("environment", "environment", re.escape(FAILED),
              "Correct that line; its own error is just above."),
    # What the batch system did.
    Signature("time-limit", "timeout", r"\*\*\* (JOB|STEP) .{0,200} DUE TO TIME LIMIT",
              "Ask for more time, or save checkpoints and set `resubmit`."),
    Signature("pre-emption", "preempted", r"\*\*\* (JOB|STEP) .{0,200} DUE TO (PREEMPT|JOB REQ)",
              "Save checkpoints, and set `resubmit` to go on by itself."),
    Signature("node-failure", "host-lost", r"DUE TO NODE FAILURE|srun: error: Node failure on",
              "Tell the site about that node, and set `retries` and `spares`."),
    Signature("oom-killer", "out-of-memory",
              r"Detected \d+ oom[-_]kill event|task \d+: Out Of Memory|[Oo]ut of memory: Killed"
              r"|Exceeded (job|step) memory limit",
              "Ask for more memory, or load less in each rank (shard the checkpoint)."),
    Signature("ray-memory", "out-of-memory",
              r"ray\.exceptions\.OutOfMemoryError|RayOutOfMemoryError|ObjectStoreFullError"
              r"|killed due to (the node running low on memory|memory pressure)|\bOOMKilled\b",
              "Ask for more memory, or load less in each rank (shard the checkpoint)."),
    Signature("ray-node-died", "host-lost", r"because its node has died|\bNodeDiedError",
              "Ray lost that node. Look in its raylet's log, and in dmesg there."),
    # Accelerators.
    Signature("absurd-allocation", "hang", r"Tried to allocate more than 1EB",
              "This follows a timeout. Look for the rank that stalled.", echo=True),
    Signature("gpu-memory", "gpu-out-of-memory",
              r"(CUDA|HIP) out of memory|(CUDA|HIP) error: out of memory|hipErrorOutOfMemory"
              r"|torch\.(cuda\.)?OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED"
              r"|(?i:(cuda|hip) (driver |runtime )?(failure|error)\b.{1,200}out of memory)"
              r"|XPU out of memory|(?i:cublas error: the resource allocation failed)"
              r"|Free memory on device .{1,60} is less than desired"
              r"|(CUDNN|CUSOLVER|CUSPARSE|HIPBLAS)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
              r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED|miopenStatusAllocFailed"
              r"|rocblas_status_memory_error|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
              r"|Failed to (CUDA|HIP) (calloc|malloc)|Triton Error \[\w+\]: out of memory"
              r"|(RESOURCE_EXHAUSTED|Resource exhausted): (?!.{0,80}\b(host|[Qq]uota)\b).{0,200}"
              r"([Oo]ut of memory|[Aa]llocat|OOM)|OOM when allocating tensor(?!.{0,200}CPU:0)"
              r"|Ran out of memory in memory space hbm|cupy\.cuda\.memory\.OutOfMemoryError"
              r"|No available memory for the cache blocks"
              r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES.{0,400}Available Free mem : \d{1,3} MB"
              r"|PT_DEVMEM.{0,40}Allocation failed",
              "Lower the batch size or the sequence length, or split the model further."),
    Signature("ecc", "gpu-fault",
              r"uncorrectable (ECC|NVLink) error|cudaErrorECCUncorrectable"
              r"|hipErrorECCNotCorrectable|Invalid access of peer GPU memory over nvlink",
              _HARDWARE),
    Signature("gpu-lost", "gpu-fault",
              r"fallen off the bus|GPU is lost|Unable to determine the device handle for"
              r"|HW Exception by GPU node", _HARDWARE),
    # No proof of a fault: a GPU in exclusive-process mode says it to a second process.
    Signature("gpu-busy", "exception", r"busy or unavailable|cudaErrorDevicesUnavailable",
              "Another process may hold that GPU in exclusive mode. See `nvidia-smi` on that host, "
              "and give each rank its own GPU."),
    Signature("gpu-access", "killed",
              r"Memory access fault by GPU|HSA_STATUS_ERROR_(MEMORY_(APERTURE_VIOLATION|FAULT)"
              r"|ILLEGAL_INSTRUCTION|EXCEPTION)",
              "A GPU kernel crashed, most often by a bug. AMD_SERIALIZE_KERNEL=3 shows which."),
    Signature("imex", "environment",
              r"MNNVL .{0,30}is available but not (working|supported)|Check the IMEX",
              "Start nvidia-imex, and give the job /dev/nvidia-caps-imex-channels. "
              "NCCL_MNNVL_ENABLE=0 does without NVLink between nodes."),
    Signature("fabric-manager", "gpu-fault", r"system not yet initialized",
              "Start Fabric Manager on that host, at exactly the driver's version."),
    Signature("driver-too-old", "environment",
              r"CUDA driver version is insufficient|NVIDIA driver on your system is too old"
              r"|no kernel image is available|Driver/library version mismatch"
              r"|invalid device function|hipError(NoBinaryForGpu|InvalidDeviceFunction)"
              r"|PTX was compiled with an unsupported toolchain",
              "Use a build that fits this host's driver and GPU, or update the driver."),
    Signature("no-gpu", "environment",
              r"No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|invalid device ordinal"
              r"|Torch not compiled with CUDA|no GPUs found",
              "Check that the job sees one GPU for each rank, and has a build that can use it."),
    Signature("duplicate-gpu", "environment", r"Duplicate GPU detected", _ONE_LAUNCHER),
    # The host's resources.
    Signature("shared-memory", "disk-full",
              r"(creating|attaching to) shared memory segment|insufficient shared memory"
              r"|posix_fallocate failed|unable to (write to file|allocate shared memory).{0,9}"
              r"(</torch_|shm)|out of shared memory\. Please"
              r"|failed to extend /dev/shm"
              r"|DataLoader worker \(pid \d+\) is killed by signal: Bus error",
              "/dev/shm is full or too small. Clear it, or give the container more."),
    Signature("disk", "disk-full",
              r"[Nn]o space left on device|[Dd]isk quota exceeded|OutOfDiskError"
              r"|unexpected pos \d+ vs \d+"
              r"|PytorchStreamWriter failed writing",
              "Free some space or inodes there, or write to a disk that has room."),
    Signature("memlock", "environment",
              r"ibv_(reg_mr|create_cq|create_qp)\w* failed.{0,20}Cannot allocate memory",
              "Raise the limit on locked memory: `prepare: {memlock: unlimited}`, `muster setup`."),
    Signature("memory", "out-of-memory",
              r"\bMemoryError\b|_ArrayMemoryError|can't allocate memory|std::bad_alloc"
              r"|\[Errno 12\] Cannot allocate memory|Failed to (malloc|realloc) \d+"
              r"|CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED|cannot allocate memory for thr"
              r"|(RESOURCE_EXHAUSTED|Resource exhausted): .{0,80}\bhost\b.{0,40}(memory|bytes)"
              r"|Failed to CUDA host alloc"
              r"|DefaultCPUAllocator: not enough|unable to mmap .{0,300}Cannot allocate memory",
              "Use less memory in each rank, or fewer ranks or loader workers on a node."),
    Signature("worker-killed", "killed", r"DataLoader worker \(pid \d+\) is killed by signal: Kill",
              "A loader's worker was killed, most often for memory. Use fewer workers."),
    Signature("ray-worker-died", "killed", r"The actor died unexpectedly|WorkerCrashedError",
              "Ray lost a worker. Look in its own log, and in dmesg on that host."),
    # The fabric.
    Signature("no-plugin", "environment",
              r"Failed to initialize any NET plugin|WARN Error: network .{1,40} not found",
              "NCCL_NET or NCCL_NET_PLUGIN names a plugin that the job cannot load. "
              "Install it in the image, or unset them."),
    Signature("ucx-devices", "environment",
              r"no usable transports/devices|no active messages transport",
              "UCX_TLS and UCX_NET_DEVICES leave UCX no way to its peers. Unset one of them."),
    Signature("mca-lists", "environment", r"mutually-exclusive MCA variables",
              "Open MPI has both an include and an exclude list of interfaces. Keep one; "
              "look in `env`, the image and mca-params.conf."),
    Signature("nic-policy", "environment", r"Unable to use a NIC_POLICY",
              "Bind each rank to one NUMA domain, or set MPICH_OFI_NIC_POLICY to GPU or BLOCK."),
    Signature("mtu", "network", r"IBV_WC_LOC_LEN_ERR|local access violation work queue error",
              "The hosts' MTUs may differ. `muster check` compares them."),
    Signature("acs", "network",
              r"Got completion .{0,120}(error |status=)(4\b|IBV_WC_LOC_PROT_ERR).{0,120}"
              r"vendor[ _]err[ =]81",
              "PCIe ACS may be breaking GPUDirect. NCCL_NET_GDR_LEVEL=0 tells; then turn ACS off."),
    Signature("wrong-adapter", "network", r"ibv_modify_qp failed",
              "NCCL may have adapters that are not on the fabric. See `muster net env`."),
    Signature("rdma-timeout", "network",
              r"Got completion .{0,120}(error|status)[ =](12\b|IBV_WC_RETRY_EXC_ERR)",
              "A peer did not answer over RDMA. If none died, check the ports and the RoCE GID.",
              echo=True, stated=True),
    Signature("fabric-error", "network",
              r"NET/IB ?: .{0,60}(Got completion|Got async .{0,40}(port error|fatal)|async fatal)"
              r"|Transport retry count exceeded on|libfabric:.{0,300}\bUNDELIVERABLE"
              r"|Call to (recv from|send to) \S+ failed : (Connection timed|No route|Network is)"
              r"|NET/OFI .{0,60}completed with error|Unresponsive receiver|Unreachable remote"
              r"|WARN NET/OFI .{0,80}(cq_read|[Uu]nable to (send|post|read|insert))"
              r"|encountered a fatal error \(detected in|MPIDI_OFI_handle_cq_error",
              "If no rank died, check the adapters and links with `muster check`. "
              "On EFA, the security group must allow all traffic within itself.",
              echo=True, stated=True),
    Signature("nccl-versions", "environment", r"is neither AF_INET\(2\) nor AF_INET6",
              "The hosts load different versions of NCCL. `muster check` shows which."),
    Signature("sizes-differ", "exception",
              r"[Mm]essage truncated|op\.preamble\.length <= op\.nbytes"
              r"|mismatch between collectives",
              "The ranks disagree on a collective's size, or on NCCL's settings."),
    # Addresses and the rendezvous.
    Signature("no-interface", "environment",
              r"Unable to find address for: |no socket interface found", _INTERFACE),
    Signature("loopback", "network", r"Connection refused.{0,40}remote=\[127\.",
              f"A host's name resolves to loopback. {_INTERFACE}"),
    Signature("no-connection", "network",
              r"socket(StartConnect|PollConnect|FinalizeAccept)\b(?!.*retrying).{0,120}"
              r"(failed|returned|exceeded)|(WARN |Net : )(Connect to \S+|Call to connect) failed",
              f"NCCL could not connect. `muster check` finds a firewall. {_INTERFACE}",
              echo=True, stated=True),
    Signature("docker-bridge", "network",
              r"received unexpected process identifier|connect\(\) to 172\.17\.0\.1 failed",
              "MPI tried docker0, whose address every host has. "
              "Set `network.interface` to the one that `muster net env` shows."),
    Signature("other-mpi", "environment", mpi.REFUSED, mpi.ADVICE),
    Signature("port-taken", "network", r"Address already in use|EADDRINUSE",
              f"Use $MASTER_PORT, which is free for each attempt. {_ONE_LAUNCHER}"),
    Signature("unknown-name", "network", r"cannot be retrieved \(gai error",
              "A host's name does not resolve on the others. Meet at $MASTER_ADDR, statically."),
    Signature("old-store", "environment",
              r"store based barrier.{0,200}world_size=(\d+), worker_count=(?!\1\b)\d+",
              "Ranks are missing, or an earlier attempt's store is in use. Use a fresh store."),
    Signature("clocks", "network", r"RendezvousClosedError|failed to send a keep-alive heartbeat",
              "Use a static rendezvous, and check that the hosts' clocks agree.", echo=True),
    # How it was launched.
    Signature("container", "environment",
              r"pyxis: (couldn't start container|failed to (import|create)|container start failed)"
              r"|spank_pyxis\.so: task_init\(\) failed|Error response from daemon: "
              r"|Cannot connect to the Docker daemon|connect to the [Dd]ocker (daemon socket|API)"
              r"|docker: invalid reference|OCI runtime (create failed|error|attempted)"
              r"|nvidia-container-cli: .{0,40}error|unresolvable CDI devices"
              r"|Error: (initializing source|short-name |crun: |runc: |statfs )|: image not known"
              r"|Error: (unable to copy from source|creating container storage|copying system im)"
              r"|executable file not found in \$PATH|FAILED to lookup \w+ image"
              r"|ERROR +: Failed to create \w+ namespace|FATAL: +image targets "
              r"|FATAL: .{0,200}[Ff]ailed to get checksum for"
              r"|FATAL: +(container creation failed|While (checking|making|pulling|performing)"
              r"|could not open image|Unable to handle \S+ uri|while extracting|Couldn't determine)"
              r"|\[ERROR\] (URL \S+ returned error code|\S+/hooks\.d/\S+ exited with return code)"
              r"|\[ERROR\] (No such file or directory: \S+\.sqsh|Invalid image)"
              r"|enroot-(mount|switchroot|nsenter|unshare): failed|: exec format error"
              r"|ErrImagePull|ImagePullBackOff",
              "The container did not start. Check the image's name, the login to its registry, "
              "and the mounts."),
    Signature("crlf", "environment", r"\$'[^'\n]{0,80}\\r'|\^M: bad interpreter|/\w+\\r\W*: No su",
              "The script has Windows line ends. Save it with Unix ones."),
    Signature("host-key", "environment", r"Host key verification failed",
              "Record the host's key first. " + _TRUST),
    Signature("no-trust", "environment", r"Permission denied \((?:publickey|password|gssapi)",
              "An SSH login was refused. " + _TRUST),
    Signature("hostfile", "environment",
              r"Hostfile contains a bad entry|Unable to find hostfile|Could not resolve hostname",
              "Check the hostfile. $MUSTER_HOSTFILE is one that fits the run."),
    Signature("no-master", "environment", r"Using IP address of  for node",
              "A login script's output hid the master's address. Pass --master_addr."),
    Signature("pasted-variable", "environment", r"syntax error near unexpected token",
              "Check the quotes. A launcher may have pasted a variable into a shell line."),
    Signature("layout", "environment",
              r"world[_ ]size \(\d+\) is not divisible|should be divisible by the pipeline",
              "The parallel layout does not fit the ranks. `muster plan` lists those that do."),
    Signature("missing", "environment",
              r"execve\(\): [^:\n]{1,300}: (No such file|Permission denied)|"
              r"sh: line \d+: [^:\n]{1,300}: No such file or directory|"
              r"ModuleNotFoundError|No module named|: command not found|can't open file"
              r"|error while loading shared libraries|ImportError: .{0,200}(\.so|undefined symbol)",
              "Check that the host has it. Activate your venv before `muster run`, or set `venv`."),
    Signature("arguments", "environment",
              r"error: (unrecognized arguments|the following arguments are required|argument -)"
              r"|(?m:^\S+\.py: error: )|Error: (No such (option|command)|Missing (option|argument)"
              r"|Invalid value for|Got unexpected extra arg)|FATAL Flags parsing error"
              r"|usage: (?s:.*)\n(?!srun|slurmstepd)[\w.-]+( [\w.-]+){0,3}: error: "
              r"|not used by the HfArgumentParser|Could not override '|Error parsing override"
              r"|hydra\.errors\.\w+Exception|Could not consume arg|Unrecognized options: "
              r"|│ (No such (option|command)|Missing (option|argument)|Invalid value for)"
              r"|╭─ (Required options|Parsing error) |received no value for the required argument"
              r"|Cannot find primary config|In '[^']{1,200}': Could not find '|error: Parser key "
              r"|s(run|batch): (unrecognized|invalid) option|error: (invalid choice|ambiguous opt)"
              r"|Invalid generic resource \(gres\)|There are not enough slots available",
              "Correct the command's arguments."),
    # Wrong sums and failed reads or writes may be one host's fault.
    Signature("workload", "environment",
              r"muster_workloads[.\w]*: error: (?!.*(came out wrong|cannot save|Input/output error"
              r"|Stale file handle))",
              "Correct what its last line names."),
    Signature("hang-up", "killed", r"got signal: 1\b|Signals\.SIGHUP",
              "Its terminal was closed. `muster run --detach` outlives the terminal."),
    Signature("breakpoint", "exception", r"\bBdbQuit\b|Quitting pdb will kill the process",
              "It stopped at a `breakpoint()`, and the debugger quit or had no input. "
              "To type there, run it with `--stdin-rank N`, where N is the rank."),
    Signature("download", "exception",
              r"(requests|urllib3|botocore)\.exceptions\.\w+: .{0,300}Connection reset",
              "A download broke off. Fetch the data before the job, in a `before` step."),
    # What the healthy ranks say.
    Signature("barrier", "hang",
              r"failed to pass monitoredBarrier|successfully reached monitoredBarrier"
              r"|but didn't join collective|are the lagging ranks",
              "Rank 0's log names the rank that did not come.", echo=True),
    Signature("peer-gone", "network",
              r"Connection (reset|closed) by|Connection was likely closed|Broken pipe"
              r"|ncclRemoteError|remote process exited|DistNetworkError|connectFullMesh failed"
              r"|gloo/transport/\S+\] (Read|Write) error|Failed to recv, got 0 bytes"
              r"|No route to host",
              _OTHER_LOGS, echo=True),
    Signature("peer-late", "hang",
              r"Watchdog caught collective|Timed out waiting \d+ms|Socket Timeout|DistStoreError"
              r"|store->get\('\d+'\) got error|watchdog got stuck|monitoredBarrier"
              r"|NCCL communicator was aborted|RendezvousTimeoutError",
              "Suspect the rank that did not complain. `hang_timeout` takes every rank's stack.",
              echo=True),
    Signature("firewall", "network", r"unhandled system error|ncclSystemError",
              "Run with NCCL_DEBUG=WARN for the reason; `muster check` finds a firewall.",
              echo=True),
    # Last, since what the launcher said before it may tell more.
    Signature("never-started", "environment", r"the launcher ended without starting this rank",
              "The container or the launcher could not start; its own error is just above."),
)
# fmt: on


def recognise(text: str) -> Signature | None:
    return next((s for s, pattern in _compiled() if pattern.search(text)), None)


@functools.cache
def _compiled() -> list[tuple[Signature, re.Pattern[str]]]:
    """Not at import: a run that goes well never needs them."""
    return [(signature, re.compile(signature.pattern)) for signature in SIGNATURES]
