import shutil
import sys
from pathlib import Path

import pytest

from agent_reach.core.security import redaction

pytest_plugins = ["agent_reach.testing.fixtures"]

DISABLE_BACKGROUND_TRAFFIC_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# Any other host name that Chromium resolves fails immediately, without a DNS query.
LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@pytest.fixture(scope="module", autouse=True)
def reset_known_secrets():
    """Redaction is global to the process, so one test module's secrets could be masked in another's output."""
    redaction._known_secrets.clear()
    redaction.register_secrets([])


@pytest.fixture
def browser():
    """It has function scope: Playwright's sync API occupies the thread's event loop, which async tests need."""
    from playwright.sync_api import sync_playwright

    chromium_path = shutil.which("chromium") or shutil.which("chromium", path=Path(sys.executable).parent)
    assert chromium_path, "chromium is not on PATH; `make test` installs it"
    flags = [*DISABLE_BACKGROUND_TRAFFIC_FLAGS, LOOPBACK_ONLY_FLAG]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=chromium_path, args=flags)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    new_page = browser.new_page()
    new_page.set_default_timeout(15_000)
    return new_page
