"""Attaches each integration when the application imports its library, and never before."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from monitor.sdk import integrations
from monitor.sdk.instrument.family import say_once
from monitor.sdk.instrument.seen import seen
from monitor.sdk.integrations import Integration

Waiting = list[tuple[str, Integration]]  # each with the package that lists it


def attach_on_import() -> None:
    finder = _Finder()
    for package in _packages():
        for integration in package.INTEGRATIONS:
            finder.waiting.setdefault(integration.module, []).append(
                (package.__name__, integration)
            )
    sys.meta_path.insert(0, finder)
    for name in list(finder.waiting):
        if name in sys.modules:
            finder.attach(name)


def _packages() -> list[ModuleType]:
    folders = [each for each in os.scandir(integrations.__path__[0]) if each.is_dir()]
    names = sorted(each.name for each in folders if os.path.isfile(f"{each.path}/__init__.py"))
    return [integrations, *(import_module(f"{integrations.__name__}.{name}") for name in names)]


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, Waiting] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another tool's finder may ask all the others in its turn, and so come back here.
        if name not in self.waiting or self._is_asking():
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
        for package, integration in self.waiting.pop(name, ()):
            try:
                _attach(package, integration, sys.modules[name])
            except Exception as error:
                say_once(f"{integration.name} is not watched: {type(error).__name__}: {error}")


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
        self._real.exec_module(module)
        self._finder.attach(self._spec.name)


def _attach(package: str, integration: Integration, module: ModuleType) -> None:
    version = ""
    if integration.versions is not None:
        if (found := _installed_version(integration, module)) is None:
            return  # a module of the application's own, which only has the same name
        version, (oldest, too_new) = found, integration.versions
        if not _numbers(oldest) <= _numbers(version) < _numbers(too_new):
            known = f"this rollwatch knows versions from {oldest} to before {too_new}"
            return say_once(f"{integration.name} {version} is not watched: {known}.")
    import_module(f"{package}.{integration.file}").attach(module)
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
