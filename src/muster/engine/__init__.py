"""The loop: resume, choose hosts, attempt, record."""
