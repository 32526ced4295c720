"""Make docs/report.png again, with `chromium` on PATH: `python docs/picture.py [RUN...]`.

Without a run file, it shows a check on an H100, after a bump of transformers.
"""

import base64
import sys
import tempfile
from pathlib import Path

from pytest_llmperf.cli import main

ROOT = Path(__file__).parents[1]
WIDTH = 1000
sys.path.append(str(ROOT / "tests" / "report"))

import browser  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    runs, page = sys.argv[1:] or [f"{ROOT}/tests/data/releases/attention-fallback.json"], Path(folder, "report.html")
    if code := main(["report", *runs, f"--html={page}"]):
        sys.exit(code)
    with browser.chromium(Path(folder, "profile")) as chromium:
        chromium.open(page, width=WIDTH)
        height = chromium.evaluate("document.querySelector('details').getBoundingClientRect().bottom")
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": height, "scale": 1}
        picture = chromium.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
    (ROOT / "docs" / "report.png").write_bytes(base64.b64decode(picture["data"]))
