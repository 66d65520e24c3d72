import shutil

import pytest

from harness.analysis import load
from tests.analysis import synthetic


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A baseline and two chains."""
    return load(
        synthetic.sweep(tmp_path_factory.mktemp("small"), prompts=9, categories=("chat", "code", "maths"))
    )


@pytest.fixture
def browse():
    """Opens a file in Chromium, offline. The page must load nothing else, and raise no error or dialog."""
    browsers = filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser")))
    if not (chromium := next(browsers, None)):
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    events, opened = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", events.append)
        page.on("dialog", events.append)

        def open_file(path):
            opened.append(path.as_uri())
            page.goto(path.as_uri())
            return page

        yield open_file
    assert events == opened
