"""Compiles the worker's hot path where there is a C compiler. It works without one too."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
IN_C = sorted(ROOT.glob("monitor/**/_*.c"))
COMPILED = ROOT / "monitor/compiled"
HEADERS = ("shortcuts.h", "caches.h")

# Without these, Cython takes annotations for C types, and numbers could overflow.
_AS_PYTHON = ("-3", "-X", "annotation_typing=False", "-X", "infer_types=False")
_SMALLER = ("-X", "optimize.unpack_method_calls=False")
_OWN_CODE = re.compile(r"(?s)(?<=Code section: module_code ### \*/\n).*?(?=/\* #### Code section)")
_CHECKSUM = re.compile(r"\.[0-9a-f]{8}\.")
_NAME = r"__pyx_mstate_global->__pyx_n_u_"
_METHOD = rf"__Pyx_PyObject_FastCallMethod\(\(PyObject\*\)(?={_NAME}"
REPLACEMENTS = {
    rf"{_METHOD}get,)": "CACHED_get(",
    rf"{_METHOD})": "CACHED_FastCallMethod(",
    rf"__Pyx_PyObject_(?=[GS]etAttrStr\([^,\n]+, {_NAME})": "CACHED_",
    r"__Pyx_PyObject_(?=(IsTrue|FastCall|GetItem)\()": "quick_",
    r"__Pyx_(?=GetItemInt\(\w+, -?\d+L?,)": "quick_",
}


def compile_c(source: Path, target: Path) -> None:
    compiler, *flags = shlex.split(sysconfig.get_config_var("LDSHARED") or "cc")
    command = [*shlex.split(os.environ.get("CC") or compiler), *flags, "-O2", "-fPIC", "-DNDEBUG"]
    command += ["-fwrapv", "-fno-plt", f"-I{sysconfig.get_path('include')}", f"-I{COMPILED}"]
    subprocess.run([*command, source, "-o", target], check=True)


def compile_python(module: str, source: Path, target: Path) -> None:
    code = target.with_suffix(".c")
    cython = [sys.executable, "-m", "cython", *_AS_PYTHON, *_SMALLER, "--module-name", module]
    subprocess.run([*cython, source.name, "-o", code], cwd=source.parent, check=True)
    cached = _OWN_CODE.sub(_quickened, code.read_text(), count=1)
    code.write_text(cached)
    compile_c(code, target)


def _quickened(own_code: re.Match[str]) -> str:
    code = own_code[0]
    for pattern, replacement in REPLACEMENTS.items():
        code = re.sub(pattern, replacement, code)
    return "".join(f'#include "{name}"\n' for name in HEADERS) + code


class HotPath(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._is_editable, self._build_data = version == "editable", build_data
        compiled = runpy.run_path(str(COMPILED / "__init__.py"))
        jobs = {
            compiled["binary_of"](name): partial(compile_python, name, compiled["source_of"](name))
            for name in compiled["MODULES"]
        }
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            return  # all of it relies on the GIL
        if self._is_editable:
            jobs = {target: job for target, job in jobs.items() if not _is_current(target)}
        try:
            for source in IN_C:  # first, since they show at once whether there is a compiler
                target = source.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
                self._build(target, partial(compile_c, source))
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(self._build, jobs, jobs.values()))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The worker will run in Python, which is slower: {error}")

    def _build(self, target: Path, job: "partial[None]") -> None:
        job(built := Path(self._scratch.name, target.name))
        if self._is_editable:
            # Removed and not overwritten, since a worker may be running from it.
            for outdated in target.parent.glob(_CHECKSUM.sub(".*.", target.name)):
                outdated.unlink()
            shutil.copy(built, target)
        else:
            self._build_data["force_include"][str(built)] = target.relative_to(ROOT).as_posix()
            self._build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _is_current(binary: Path) -> bool:
    """Its name vouches for its source."""
    newest = max(each.stat().st_mtime for each in (Path(__file__), *COMPILED.glob("*.h")))
    return binary.exists() and binary.stat().st_mtime > newest
