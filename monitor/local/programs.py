"""The programs that the local servers need, and how to get them. Standard library only."""

import shutil

from monitor.errors import UserError

# Each installer's command, and its packages for java, mvn and redis-server.
_INSTALLERS = {
    "apt-get": ("sudo apt-get install", "default-jre-headless", "maven", "redis-server"),
    "dnf": ("sudo dnf install", "java-21-openjdk-headless", "maven", "valkey"),
    "pacman": ("sudo pacman -S", "jre-openjdk-headless", "maven", "valkey"),
    "brew": ("brew install", "--cask temurin", "maven", "redis"),
    "conda": ("conda install -c conda-forge", "openjdk", "maven", "redis-server"),
}
_PROGRAMS = ("java", "mvn", "redis-server")


def _which(name: str) -> str | None:
    return shutil.which(name) or (shutil.which("valkey-server") if name == "redis-server" else None)


def find_programs(*names: str) -> list[str]:
    """Returns their paths. Raises UserError with the one command that installs the missing ones."""
    paths = list(map(_which, names))
    missing = [name for name, path in zip(names, paths, strict=True) if path is None]
    if missing:
        raise UserError(f"not on PATH: {', '.join(missing)}. Run: {install_command(missing)}")
    return list(filter(None, paths))


def install_command(names: list[str]) -> str:
    command, *packages = _INSTALLERS[next(filter(shutil.which, _INSTALLERS), "apt-get")]
    wanted = [packages[_PROGRAMS.index(name)] for name in names]
    if command.startswith("brew"):  # casks and formulae cannot share a command
        return " && ".join(f"{command} {package}" for package in wanted)
    return " ".join((command, *wanted))
