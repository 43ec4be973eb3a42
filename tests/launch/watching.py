from lab.machine import wait_for


def await_output(process, project, rank, text):
    """Wait until that rank's log has `text`, and fail at once if the command ends without."""

    def printed():
        ended = process.poll() is not None
        logs = [log.read_text() for log in project.out.glob(f"runs/*/*/rank-{rank}.log")]
        found = any(text in log for log in logs)
        assert found or not ended, "\n".join([*logs, *process.communicate()])
        return found

    wait_for(printed, 60, f"rank {rank} to print {text!r}")
