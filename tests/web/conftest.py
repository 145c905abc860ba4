"""A browser for each test file: Playwright holds this thread's event loop, which async tests need back."""

import pytest

from tests.support.browser import CHROMIUM, Visitor, chromium


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("there is no Chromium on PATH; on Debian, `apt-get install chromium`")
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    visitors = []

    def visit(url, **options):
        visitors.append(Visitor(browser, url, **options))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.page.context.close()
    assert [fault for visitor in visitors for fault in visitor.faults] == []
