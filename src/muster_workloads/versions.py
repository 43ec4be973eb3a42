"""Writes down which Python and which packages a job has, without the cost of importing any.

It runs under whatever Python the job has, so it keeps to the syntax of 3.6.
"""

import json
import os
import sys
from typing import Dict


def packages() -> Dict[str, str]:
    found: Dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder):
            stem, kind = os.path.splitext(entry)
            if kind in (".dist-info", ".egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                found.setdefault(name.lower(), version)
    return dict(sorted(found.items()))


if __name__ == "__main__":
    facts = {"python": sys.version.split()[0], "executable": sys.executable, "packages": packages()}
    with open(sys.argv[1] + ".part", "w") as file:
        json.dump(facts, file)
    os.replace(sys.argv[1] + ".part", sys.argv[1])
