"""Lets SGLang import its kernels and media packages, which the tests do not install.

Python imports this file in every process that has its folder on PYTHONPATH.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

# A text model needs nothing from the media packages, but SGLang calls them as it is imported.
ERRORS = dict.fromkeys(["soundfile", "torchaudio", "torchvision"])
ERRORS["sgl_kernel"] = NotImplementedError


class StandIn(ModuleType):
    __version__ = "0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        error = ERRORS[self.__name__.partition(".")[0]]
        return MagicMock(side_effect=error and error(f"{self.__name__}.{name} is a stand-in"))


class Importer:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ERRORS else None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Importer())  # It comes last, so a real package wins.
