"""The manual agrees with the code, and its commands work."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest

from lab import HOME
from lab.machine import REPOSITORY

REFERENCE = runpy.run_path(str(REPOSITORY / "scripts/reference.py"))
COMMANDS = {context.command_path: context for context in REFERENCE["commands"]()}
README, DOCS = REPOSITORY / "README.md", REPOSITORY / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md")), *sorted(REPOSITORY.glob("examples/**/README.md"))]
BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_reference_is_current(tmp_path):
    # In a process of its own, since click remembers how other tests have called a command.
    subprocess.run([sys.executable, REPOSITORY / "scripts/reference.py", tmp_path], check=True)
    for name in ("commands.md", "keys.md"):
        assert (DOCS / name).read_text() == (tmp_path / name).read_text(), (
            "run scripts/reference.py"
        )


def test_every_key_is_explained_on_its_page():
    missing = [
        f"{key}.{inner}"
        for keys in REFERENCE["file_keys"]().values()
        for key, inside in keys.items()
        for text in [(DOCS / f"{REFERENCE['PAGES'][key]}.md").read_text().replace("-", "_")]
        for inner in [key, *inside]
        if not re.search(rf"\b_*{inner.rpartition('.')[2]}\b", text)
    ]
    assert not missing


def test_every_command_has_an_example():
    assert len(COMMANDS) > 25
    for name, context in COMMANDS.items():
        assert re.search(rf"Examples?:\n(.*\n)*.*{name}\b", context.get_help()), name


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert [page.name for page in DOCS.glob("*.md") if page.name not in README.read_text()] == []


def test_every_flag_in_the_manual_exists():
    unknown = []
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for line in re.findall(r"(?m)(?:^|`|\$ |^ +)(muster [a-z][^`|#\n]*)", text):
            name = next((name for name in COMMANDS if f"{line} ".startswith(f"{name} ")), None)
            if not name or COMMANDS[name].command.context_settings.get("ignore_unknown_options"):
                continue
            options = COMMANDS[name].command.params
            known = {"--help"} | {flag for o in options for flag in (*o.opts, *o.secondary_opts)}
            ours = re.sub(r"'[^']*'|\"[^\"]*\"", "", line).partition(" -- ")[0]
            flags = re.findall(r" (--?[a-z][\w-]*)", ours)
            unknown += [f"{page.name}: {name} {flag}" for flag in flags if flag not in known]
    assert not unknown


@pytest.mark.parametrize(
    ("page", "ending"),
    [(README, "1 run: 1 ok."), (DOCS / "tutorial.md", "2 checks met what was expected.")],
    ids=["README", "tutorial"],
)
def test_the_commands_work_as_typed(unshared, lab, page, ending):
    aliases = "".join(f"Host gpu0{n}\n HostName n{n}\n" for n in (1, 2))
    lab.controller.write(f"{HOME}/.ssh/config", aliases, 0o600)
    env, said = lab.user_environment(), ""
    try:
        for kind, text in BLOCK.findall(page.read_text()):
            if named := re.match(r"# (\S+\.yaml)\n", text):
                unshared.write(named[1], text)
            for line in text.splitlines() if kind == "sh" else []:
                if shlex.split(line)[0] not in ("make", "pip"):  # tested below, and in install/
                    said += lab.controller.sh(line, user=True, cwd=unshared.folder, env=env)
    finally:
        (lab.controller.home / ".ssh/config").unlink()
    assert ending in said
