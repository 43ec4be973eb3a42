"""Running a job inside Docker, Podman, Apptainer or Pyxis."""
