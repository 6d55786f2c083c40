"""The pinned releases, and how each is downloaded."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".upstream"
UV = Path(sys.executable).with_name("uv")


@dataclass(frozen=True)
class Base:
    project: str
    version: str
    sha256: str | None
    ruff: str
    ruff_options: list[str] = field(default_factory=list)
    wheel: dict[str, str] | None = None
    stack: str | None = None
    tests: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.project} {self.version}"

    @property
    def python(self) -> Path:
        return ROOT / ".stacks" / self.stack / "bin/python" if self.stack else Path(sys.executable)


def load() -> list[Base]:
    return [Base(**entry) for entry in tomllib.loads((ROOT / "upstream/bases.toml").read_text())["base"]]


def output(*command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    result = subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def newest(base: Base) -> Base:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as wanted:
        print(base.project, file=wanted, flush=True)
        pin = output(UV, "pip", "compile", "--no-deps", "--upgrade", "--universal", wanted.name)
    version = re.findall(rf"^{base.project}==(\S+)", pin, re.MULTILINE)[-1]
    return base if version == base.version else dataclasses.replace(base, version=version, sha256=None)


def unpack(base: Base, folder: Path) -> None:
    """A fresh copy of the release, checked against its hash."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    requirement = folder.with_name(f"{folder.name}.txt")
    requirement.write_text(f"{base.project}=={base.version}" + (f" --hash=sha256:{base.sha256}" if base.sha256 else ""))
    if base.wheel:
        platform = ("--python-platform", base.wheel["platform"], "--python-version", base.wheel["python"])
        place = ("--target", folder, "--no-cache")
        variables = {"MACOSX_DEPLOYMENT_TARGET": base.wheel["macos"]}
        output(UV, "pip", "install", "--no-deps", *platform, *place, "-r", requirement, cwd=None, **variables)
        return
    archive = folder.with_name(f"{base.project.replace('-', '_')}-{base.version}.tar.gz")
    if not archive.exists() or hashlib.sha256(archive.read_bytes()).hexdigest() != base.sha256:
        # pip builds the metadata, for which the setuptools at hand will do.
        only_source = ("--no-deps", "--no-build-isolation", "--no-binary", base.project)
        output(sys.executable, "-m", "pip", "download", *only_source, "--dest", folder.parent, "-r", requirement)
    with tarfile.open(archive) as source, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        source.extractall(scratch, filter="data")
        Path(scratch, archive.name.removesuffix(".tar.gz")).rename(folder)
