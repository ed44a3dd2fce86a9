"""Headless Chromium, with no traffic of its own."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
