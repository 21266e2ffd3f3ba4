"""Compiles the worker's hot path where there is a C compiler. It works without one too."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
IN_C = sorted(ROOT.glob("monitor/**/_*.c"))


def compile_c(source: Path, target: Path) -> None:
    compiler, *flags = shlex.split(sysconfig.get_config_var("LDSHARED") or "cc")
    command = [*shlex.split(os.environ.get("CC") or compiler), *flags, "-O2", "-fPIC", "-DNDEBUG"]
    command += ["-fwrapv", "-fno-plt", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*command, source, "-o", target], check=True)


class HotPath(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._is_editable, self._build_data = version == "editable", build_data
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            return  # all of it relies on the GIL
        try:
            for source in IN_C:
                target = source.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
                self._build(target, partial(compile_c, source))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The worker will run in Python, which is slower: {error}")

    def _build(self, target: Path, job: "partial[None]") -> None:
        job(built := Path(self._scratch.name, target.name))
        if self._is_editable:
            # Removed and not overwritten, since a worker may be running from it.
            target.unlink(missing_ok=True)
            shutil.copy(built, target)
        else:
            self._build_data["force_include"][str(built)] = target.relative_to(ROOT).as_posix()
            self._build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
