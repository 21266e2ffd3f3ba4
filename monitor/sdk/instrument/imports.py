"""Attaches each integration when the application imports its library, and never before."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from monitor.sdk import integrations
from monitor.sdk.instrument.family import say_once
from monitor.sdk.instrument.seen import seen
from monitor.sdk.instrument.shield import hide_frame
from monitor.sdk.integrations import Integration


def attach_on_import() -> None:
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    for name in list(sys.modules):
        finder.load_integration(name)
    for name in list(finder.waiting):
        if name in sys.modules:
            finder.attach(name)


class _Finder:
    def __init__(self) -> None:
        self.unloaded = integrations.file_names()
        self.waiting: dict[str, Integration] = {}  # by the module whose import attaches it

    def _unloaded_file(self, module: str) -> str | None:
        parts = module.split(".", 2)
        return next((e for e in (parts[0], "_".join(parts[:2])) if e in self.unloaded), None)

    def load_integration(self, module: str) -> None:
        """Load the integration of the library that this module is a part of, if there is one."""
        if (file := self._unloaded_file(module)) is None:
            return
        try:
            if integration := integrations.load(file):
                self.waiting |= dict.fromkeys(integration.on_import, integration)
        except Exception as error:
            _say_unwatched(file, error)
        self.unloaded.discard(file)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another tool's finder may ask all the others in its turn, and so come back here.
        if not (name in self.waiting or self._unloaded_file(name)) or self._is_asking():
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None) if finder is not self else None
            if find is not None and (spec := find(name, path, target)) is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self)
                return spec  # type: ignore[no-any-return]
        return None

    def _is_asking(self) -> bool:
        frame = sys._getframe(1)
        code, name = frame.f_code, frame.f_locals["name"]
        while frame := frame.f_back:  # type: ignore[assignment]
            if frame.f_code is code and frame.f_locals["name"] == name:
                return True
        return False

    def attach(self, name: str) -> None:
        if (integration := self.waiting.pop(name, None)) is not None:
            try:
                _attach(integration, name)
            except Exception as error:
                _say_unwatched(integration.name, error)


def _say_unwatched(library: str, error: Exception) -> None:
    say_once(f"{library} is not watched: {type(error).__name__}: {error}")


class _Loader:
    """Stands in for the real loader only until the module starts to run."""

    def __init__(self, spec: ModuleSpec, finder: _Finder) -> None:
        self._spec: Any = spec
        self._finder = finder
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:
            self._spec.loader = module.__loader__ = self._real
        self._finder.load_integration(self._spec.name)
        try:
            self._real.exec_module(module)
        except BaseException as error:
            hide_frame(error)
            raise
        self._finder.attach(self._spec.name)


def _attach(integration: Integration, name: str) -> None:
    module, version = sys.modules[name], ""
    if integration.versions is not None:
        if (found := _installed_version(integration, module)) is None:
            return  # a module of the application's own, which only has the same name
        version, (oldest, too_new) = found, integration.versions
        if not _numbers(oldest) <= _numbers(version) < _numbers(too_new):
            known = f"this rollwatch knows versions from {oldest} to before {too_new}"
            return say_once(f"{integration.name} {version} is not watched: {known}.")
    integration.on_import[name](module)
    seen.attached[integration.name] = version


def _installed_version(integration: Integration, module: ModuleType) -> str | None:
    if isinstance(version := vars(module).get("__version__"), str):
        return version
    from importlib import metadata  # slow to import, so it comes second

    try:
        return metadata.version(integration.name)
    except metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> tuple[int, ...]:
    """A pre-release counts as its release."""
    import re

    release = re.match(r"[\d.]*", version)
    numbers = [int(part) for part in (release[0] if release else "").split(".") if part]
    return (*numbers, *[0] * (4 - len(numbers)))
