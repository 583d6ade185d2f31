"""The manual's links, its length, and the messages that it quotes."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
FOR_USERS = [
    ROOT / "README.md",
    *(page for page in ROOT.glob("docs/*.md") if page.stem not in ("architecture", "testing")),
]
PRODUCT = "advice checkpoint cli cmake cpu_backend integrations io python settings topology"


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_pages_for_users_stay_short():
    assert sum(len(page.read_text().split()) for page in FOR_USERS) <= 14000


def test_the_page_of_errors_quotes_real_messages():
    files = [file for folder in PRODUCT.split() for file in (ROOT / folder).rglob("*")]
    sources = "".join(file.read_text() for file in files if file.suffix in (".cpp", ".hpp", ".py", ".in"))
    sources = re.sub(r'"\s*\n\s*f?"', "", sources)  # A long message goes on in the next line.
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    quoted = [words for cell in cells for words in re.findall(r"`(.*?)`", cell)]
    assert len(quoted) > 20
    assert [words for words in quoted if words not in sources] == []
