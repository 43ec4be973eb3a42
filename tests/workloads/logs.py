"""Reading the trainer's log."""

SMALL = "--steps 10 --seq 24 --layers 2 --hidden 48 --heads 6 --global-batch 12 --seed 3"


def steps(log):
    lines = (line.split() for line in log.splitlines() if line.startswith("step="))
    return [dict(word.split("=") for word in words) for words in lines]


def column(log, name="loss"):
    return [float(step[name]) for step in steps(log)]
