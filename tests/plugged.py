"""The Python examples of the released manual, and its two plug-ins as an installed package."""

from pathlib import Path

EXAMPLES = Path(__file__).parent / "stored/manual-9558b77"
TICKS = "echo tick 1 took 20 ms; echo tick 2 took 20 ms"


def example(page):
    return (EXAMPLES / f"{page}.py.txt").read_text()


def install(project, ticks="", checks="", folder="site"):
    """Returns the variables under which Python finds it. `ticks` and `checks` are more code."""
    project.write(f"{folder}/ticks.py", example("results") + ticks)
    project.write(f"{folder}/ourchecks.py", example("checks") + checks)
    project.write(f"{folder}/ours-1.2.dist-info/METADATA", "Name: ours\nVersion: 1.2\n")
    points = "[muster.formats]\nticks = ticks:Ticks\n[muster.checks]\nbios = ourchecks:bios\n"
    project.write(f"{folder}/ours-1.2.dist-info/entry_points.txt", points)
    return {"PYTHONPATH": str(project.folder / folder)}
