"""What a file's name says about its part in a run."""

import os
import re

SCRIPTS = (".py", ".sh", ".bash")
_COMPILED = (".so", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip")
CONFIGS = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".conf", ".gin", ".jsonnet")
# Jobs write these as often as they read them.
_TEXT = (".json", ".txt", ".csv", ".xml", ".jinja", ".j2", ".env")
PROSE = (".md", ".rst", ".adoc", ".tex", ".bib", ".pdf", ".html", ".docx", ".pptx")
_LOGS = (".log", ".out", ".err")
_CHECKPOINTS = (".pt", ".pth", ".ckpt")
_ABOUT = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|changelog|changes|contributing|authors|notes|todo)"
    r"([-_.][\w.-]*)?\.(md|rst|txt|adoc)|(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|NOTES|TODO)"
    r"|\.git(ignore|attributes)"
)
_OUTPUT_FOLDER = re.compile(
    r"(?:^|/)(?:out(?:puts?)?|logs?|runs|results|c(?:hec)?kp(?:oin)?ts?|wandb|lightning_logs"
    r"|mlruns|multirun|tb|tensorboard)/"
)


def is_code(name: str) -> bool:
    """People write it, and jobs hardly ever do."""
    return name.endswith(SCRIPTS + _COMPILED + CONFIGS)


def is_source(name: str) -> bool:
    return is_code(name) or name.endswith(_TEXT)


def is_about_project(name: str) -> bool:
    """A README or its like. A setup.py reads it, but no result depends on it."""
    return bool(_ABOUT.fullmatch(os.path.basename(name)))


def is_log(name: str) -> bool:
    return name.endswith(_LOGS)


def is_for_people(name: str) -> bool:
    return name.endswith(PROSE + _LOGS) or is_about_project(name)


def looks_like_output(name: str) -> bool:
    """Of an absolute path only the last folders count, since a project may lie below /runs."""
    near = "/".join(name.split("/")[-3:]) if name.startswith(("/", "~")) else name
    return name.endswith(_LOGS + _CHECKPOINTS) or bool(_OUTPUT_FOLDER.search(near))
