"""Compiles a wheel's hot path where there is a C compiler. The wheel works without one too.

An editable install is never compiled, so that no binary can hide an edit.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

AVRO_READER = Path("monitor/codec/_native.c")
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


def compile_avro_reader(root: Path) -> None:
    compiler, *flags = shlex.split(sysconfig.get_config_var("LDSHARED") or "cc")
    command = [*shlex.split(os.environ.get("CC") or compiler), *flags, "-O2", "-fPIC", "-DNDEBUG"]
    command += [f"-I{sysconfig.get_path('include')}", str(AVRO_READER)]
    subprocess.run([*command, "-o", AVRO_READER.with_suffix(SUFFIX)], cwd=root, check=True)


class HotPath(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # mypyc builds in place, so it works on a copy.
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable" or sysconfig.get_config_var("Py_GIL_DISABLED"):
            return  # the Avro reader's table of names relies on the GIL
        copy = Path(self._scratch.name)
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(Path(self.root, "monitor"), copy / "monitor", ignore=ignored)
        # Its imports would have mypy read the whole SDK, and every library that it integrates.
        (copy / "monitor" / "__init__.py").write_text("")
        mypyc = [sys.executable, "-m", "mypyc", *self.config["mypy-args"]]
        try:
            compile_avro_reader(copy)  # first, since it shows at once whether there is a compiler
            subprocess.run([*mypyc, *self.config["include"]], cwd=copy, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The engine will run uncompiled, which is slower: {error}")
        for binary in (*copy.glob(f"*{SUFFIX}"), *copy.glob(f"monitor/**/*{SUFFIX}")):
            build_data["force_include"][str(binary)] = binary.relative_to(copy).as_posix()
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
