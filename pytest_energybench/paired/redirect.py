"""Makes the base import its own code, wherever an editable install or a path would lead it to the user's tree.

The seal is what keeps the change's code out. This only turns the imports that it would refuse into the right ones.
A copy of this file is `sitecustomize` on the base's PYTHONPATH. Every Python process that the base starts may load it,
inside the measured work too, so it imports nothing that the interpreter has not loaded already.
"""

import marshal
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

SETTINGS_FILE = "redirect.marshal"
"""Beside the copy: the arguments of `Redirect`, and whether child processes need it too."""
_PLUGIN = "pytest_energybench"


class Redirect:
    def __init__(self, stand_ins: dict[str, str | None], plugin_folder: str) -> None:
        """A path whose stand-in is None is used as it is. `plugin_folder` holds the one copy of this package."""
        self._stand_ins, self._plugin_folder = stand_ins, plugin_folder

    def install(self) -> None:
        sys.path[:] = [entry and (self._own(entry) or entry) for entry in sys.path]
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> ModuleSpec | None:
        if name == _PLUGIN:
            return PathFinder.find_spec(name, [self._plugin_folder])
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or not spec.has_location or not spec.origin or not (own := self._own(spec.origin)):
            return spec
        if os.path.isfile(own):
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, own)
        folder = os.path.dirname(os.path.dirname(own) if spec.submodule_search_locations else own)
        if found := PathFinder.find_spec(name, [folder]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r} in the base", name=name)

    def _own(self, path: str) -> str | None:
        """The place in the base of a file of the other side's. None for any other file."""
        real = place = os.path.realpath(path)
        while place not in self._stand_ins and place != "/":
            place = os.path.dirname(place)
        return (own := self._stand_ins.get(place)) and own + real.removeprefix(place)


def _start() -> None:
    here = os.path.dirname(__file__)
    with open(os.path.join(here, SETTINGS_FILE), "rb") as file:
        stand_ins, plugin_folder, is_for_children = marshal.load(file)
    sys.path.remove(here)
    Redirect(stand_ins, plugin_folder).install()
    if not is_for_children and (rest := [one for one in os.environ.pop("PYTHONPATH").split(os.pathsep) if one != here]):
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.loader:  # the one that this copy is in front of
        from importlib.util import module_from_spec

        hidden.loader.exec_module(module_from_spec(hidden))


if __name__ == "sitecustomize":
    _start()
