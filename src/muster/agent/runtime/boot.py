"""The first code to run on a node: makes the sources that came with it importable."""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any, Dict, Optional


class _Importer:
    """Compiles a module when it is first used, so that a command pays only for what it needs."""

    def __init__(self, sources: Dict[str, str]) -> None:
        self.sources = sources
        self.packages = {name.rpartition(".")[0] for name in sources}

    def find_spec(self, name: str, *_: Any) -> Optional[importlib.machinery.ModuleSpec]:
        if name not in self.sources and name not in self.packages:
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=name in self.packages)

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        exec(compile(self.sources.get(name, ""), "<" + name + ">", "exec"), module.__dict__)


def boot(sources: Dict[str, str], entry: str) -> None:
    """Modules have the same names as on the controller."""
    importer: Any = _Importer(sources)
    sys.meta_path.insert(0, importer)
    importlib.import_module(entry).main()
