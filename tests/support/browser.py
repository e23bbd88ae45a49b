"""Chromium, driven by Playwright."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest


@contextmanager
def launch_chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("ERRNET_TRT_NEED_SHARED") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver, closing(driver.chromium.launch(executable_path=path, args=flags)) as browser:
        yield browser
