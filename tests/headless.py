"""Opens a page in headless Chromium, with the browser's own traffic switched off."""

import os
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


def dump_dom(path, *more_flags):
    """The finished process, whose output is the page after its scripts have run."""
    flags = ["--headless", "--disable-gpu", *QUIET.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += [f"--user-data-dir={path.parent / 'profile'}", *more_flags]
    return subprocess.run([CHROMIUM, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120)
