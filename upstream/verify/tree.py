"""A release unpacked into a git repository, where diffs go in and out and programs run against it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from mpsfix.cli.diffs import catalog
from mpsfix.cli.diffs.catalog import Diff
from upstream.verify import bases
from upstream.verify.bases import Base, output

_GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_IDENTITY = ("-c", "user.name=mpsfix", "-c", "user.email=mpsfix@example.invalid")


@dataclass(frozen=True)
class Result:
    #: passed, failed or skipped.
    outcome: str
    #: The error, or the reason for the skip.
    message: str
    traceback: str


class Tree:
    def __init__(self, base: Base, diffs: Sequence[Diff]) -> None:
        self.base = base
        self.folder = bases.CACHE / f"{base.project}-{base.version}"
        revisions = [revision for diff in diffs for revision in (diff.path, *diff.earlier)]
        self._files = sorted({name for revision in revisions for name in catalog.files_of(revision)})
        bases.unpack(base, self.folder)
        present = [self.folder / name for name in self._files if (self.folder / name).exists()]
        for file in present:  # a release that was packed on Windows has CRLF
            file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n"))
        self._git("init")
        self._git("add", "--force", *present)
        self._git("commit", "--allow-empty", "--message", str(base))
        self._git("tag", "base")

    def _git(self, *arguments: str | Path) -> None:
        output("git", *_IDENTITY, *arguments, cwd=self.folder, **_GIT)

    def apply_only(self, *diffs: Diff) -> None:
        self._git("reset", "--hard", "base")
        try:
            for diff in diffs:
                self._git("am", diff.path)
        except RuntimeError:
            self._git("am", "--abort")
            raise
        finally:  # Python's check of compiled files cannot tell two edits of one size within a second
            for file in (self.folder / name for name in self._files):
                for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
                    compiled.unlink()

    def apply_tests_only(self, *diffs: Diff) -> None:
        self.apply_only()
        for diff in diffs:
            with contextlib.suppress(RuntimeError):  # a stale diff must not stop the others; its tests will be missed
                self._git("apply", "--index", "--include=tests/*", diff.path)

    def ruff(self, files: Sequence[str]) -> None:
        ruff = (bases.UV, "tool", "run", f"ruff@{self.base.ruff}")
        options = ("--no-cache", *(self.base.ruff_options or ["--config=pyproject.toml"]))
        output(*ruff, "check", "--no-fix", *options, *files, cwd=self.folder)
        if not self.base.ruff.startswith("0.0."):  # which has no formatter
            output(*ruff, "format", "--check", *options, *files, cwd=self.folder)

    def _run(self, *arguments: str | Path, with_mpsfix: bool) -> subprocess.CompletedProcess[str]:
        """Python, with this tree in place of the installed package."""
        with tempfile.TemporaryDirectory() as scratch:
            source = self.folder / "src" if (self.folder / "src").is_dir() else self.folder
            if self.base.wheel:
                source = self._over_installed(Path(scratch))
            environment = {name: value for name, value in os.environ.items() if not name.startswith("MPSFIX")}
            environment |= {"MPSFIX_STRICT": "1", "HF_HUB_OFFLINE": "1"} | ({"MPSFIX": "1"} if with_mpsfix else {})
            environment |= {"TRANSFORMERS_TEST_DEVICE": "mps", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            environment["PYTHONPATH"] = os.pathsep.join([str(source), *filter(None, [os.environ.get("PYTHONPATH")])])
            command = [self.base.python, *arguments]
            return subprocess.run(
                command, cwd=scratch, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )

    def _over_installed(self, scratch: Path) -> Path:
        """The wheel is for macOS, so its diffs run on the installed release: a twin of links, changed alike."""
        spec = importlib.util.find_spec(self.base.project)
        assert spec and spec.origin
        installed, twin = Path(spec.origin).parent, scratch / "twin"
        for name in self._files:
            folder = twin
            for part in Path(name).parts[:-1]:
                folder = folder / part
                if folder.is_symlink() or not folder.exists():
                    folder.unlink(missing_ok=True)
                    folder.mkdir(parents=True)
                    for entry in (installed.parent / folder.relative_to(twin)).iterdir():
                        if entry.name != "__pycache__":
                            (folder / entry.name).symlink_to(entry)
            (twin / name).unlink()
            shutil.copy(installed.parent / name, twin / name)
        change = output("git", "diff", "-U1", "base", cwd=self.folder, **_GIT)
        (scratch / "change").write_text(change)
        output("git", "apply", "--allow-empty", scratch / "change", cwd=twin, GIT_DIR=os.devnull)
        return twin

    def test_results(self, tests: Sequence[str], keywords: str = "", with_mpsfix: bool = False) -> dict[str, Result]:
        """Runs the tests in one process. The results are named module.class.function."""
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch, "report.xml")
            options = ("-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}", f"--rootdir={self.folder}")
            settings = os.devnull if self.base.wheel else self.folder / "pyproject.toml"
            own_settings: tuple[str | Path, ...] = (
                "-c",
                settings,
                f"--confcutdir={self.folder}",
                "--continue-on-collection-errors",
            )
            own_settings += ("-o", "addopts=")  # PEFT's options need a coverage plugin
            paths = (self.folder / test for test in tests)
            run = self._run("-m", "pytest", *options, *own_settings, "-k", keywords, *paths, with_mpsfix=with_mpsfix)
            if run.returncode not in (0, 1) or not report.exists():
                raise RuntimeError(run.stdout)
            cases = list(ElementTree.parse(report).iter("testcase"))
        # A test that fails twice is listed twice; its failure must come last.
        results = [(f"{case.get('classname')}.{case.get('name')}", _result(case)) for case in cases]
        return dict(sorted(results, key=lambda item: item[1].outcome == "failed"))


def _result(case: ElementTree.Element) -> Result:
    for tag, outcome in (("failure", "failed"), ("error", "failed"), ("skipped", "skipped")):
        if (found := case.find(tag)) is not None:
            return Result(outcome, found.get("message", ""), found.text or "")
    return Result("passed", "", "")
