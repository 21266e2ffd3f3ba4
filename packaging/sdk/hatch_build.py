"""Takes the source from the top of the repository, with no link that Windows would break."""

import runpy
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).resolve().parent
TOP = HERE if (HERE / "monitor").is_dir() else HERE.parents[1]  # an sdist carries its own copy


class Version(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        version = runpy.run_path(str(TOP / "monitor" / "version.py"))["VERSION"]
        metadata["version"] = f"{version}+sdk"


class Source(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
        schemas = "monitor/schemas" if self.target_name == "wheel" else "schemas"
        build_data["force_include"] |= {str(TOP / "schemas"): schemas}
        build_data["force_include"] |= {
            str(path): path.relative_to(TOP).as_posix()
            for path in (TOP / "pytest_rollwatch.py", *(TOP / "monitor").rglob("*"))
            if path.is_file() and path.suffix not in (".pyc", ".so")  # this wheel is for any system
        }
