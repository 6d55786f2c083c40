"""The docs and the diffs keep step with the registry."""

import dataclasses
import re

from mpsfix import settings
from mpsfix.cli import libraries
from mpsfix.cli.bench import jobs
from mpsfix.cli.diffs import catalog
from mpsfix.fixes import FIXES
from mpsfix.patching.registry import class_of
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "upstream/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BENCHMARKS = ROOT / "docs/development/benchmarks.md"


def test_the_table_of_fixes_is_the_registrys():
    tables = (ROOT / "docs/settings.md").read_text().partition("## The fixes")[2]
    rows = re.findall(r"^\| `(\w+)` \| (.+) \|$", tables, re.MULTILINE)
    assert sorted(rows) == sorted((fix.name, fix.purpose) for fix in FIXES if fix.is_listed)


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `(MPSFIX_\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert documented == [settings.variable(field.name) for field in dataclasses.fields(settings.Settings)]


def test_every_declared_diff_exists_and_every_diff_has_its_text_and_its_row():
    names = {diff.name for diff in catalog.load()}
    of_fixes = {name for fix in FIXES for patch in class_of(fix).patches() for name in patch.diffs}
    assert of_fixes <= names
    assert {path.parent.name for path in ROOT.glob("upstream/*/pull_request.md")} == names
    assert all(f"| `{name}` |" in (ROOT / "upstream/README.md").read_text() for name in names)


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_pages_for_users_stay_short():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    assert sum(len(page.read_text().split()) for page in pages) <= 7000


def test_the_benchmarks_page_has_its_templates_text():
    written = BENCHMARKS.read_text()
    lines = (ROOT / "benchmarks/page_template.md").read_text().splitlines()
    assert [line for line in lines if "{{" not in line and line not in written] == []


def test_the_readmes_figures_are_those_of_the_benchmarks_page():
    def rows(page):
        cells = (line.strip("|").split("|") for line in page.read_text().splitlines() if line.startswith("|"))
        return [[cell.strip().removesuffix(" MiB") for cell in row] for row in cells]

    figures = [row[1:] for row in rows(ROOT / "README.md") if all(cell[0].isdigit() for cell in row[1:])]
    assert len(figures) == 7
    assert [row for row in figures if not any(set(row) <= set(measured) for measured in rows(BENCHMARKS))] == []


def test_the_supported_releases_are_those_of_the_manual_the_tests_and_the_weekly_workflow():
    manual, project = ((ROOT / name).read_text() for name in ("docs/results.md", "pyproject.toml"))
    upgraded = re.search(r"for name in (.+); do", (ROOT / ".github/workflows/newest.yml").read_text())[1].split()
    for name, (oldest, newest, _) in libraries.SUPPORTED.items():
        assert f"| {name} | {oldest} | {newest} |" in manual
        assert name == "torch" or (f'"{name}=={newest}.' in project and name in upgraded)


def test_the_predictions_that_bench_prints_are_those_of_the_benchmarks_page():
    page = BENCHMARKS.read_text()
    assert jobs.predictions().keys() == jobs.JOBS.keys()
    for name, (_, ratios) in jobs.predictions().items():
        cells = " | ".join(f"{ratio:.2f}x" for ratio in ratios.values())
        assert re.search(rf"^\| `{name}` .* {cells} \|$", page, re.MULTILINE), name
