"""The docs and the diffs keep step with the registry."""

import dataclasses
import re

from mpsfix import settings
from mpsfix.diffs import catalog
from mpsfix.fixes import FIXES
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "upstream/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_fixes_is_the_registrys():
    rows = "".join(f"| `{fix.name}` | {fix.purpose} |\n" for fix in FIXES if fix.is_listed)
    assert f"| --- |\n{rows}\n" in (ROOT / "docs/settings.md").read_text()


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `(MPSFIX_\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert documented == [settings.variable(field.name) for field in dataclasses.fields(settings.Settings)]


def test_every_declared_diff_exists_and_every_diff_has_its_text_and_its_row():
    names = {diff.name for diff in catalog.load()}
    of_fixes = {name for fix in FIXES for patch in fix.patches() for name in patch.diffs}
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
