"""The page, in a real browser."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from errnet_trt import Detector
from errnet_trt.contract import OUTPUTS
from tests.support.browser import launch_chromium
from tests.support.models import make_synthetic_pixels, read_image_array
from tests.support.server import run_test_server, send_request

pytestmark = pytest.mark.full
READ_PIXELS_SCRIPT = "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"
DISPATCH_FILE_SCRIPT = """([type, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name));
    const EventClass = type === "paste" ? ClipboardEvent : DragEvent;
    document.body.dispatchEvent(new EventClass(type, {bubbles: true, clipboardData: data, dataTransfer: data}));
}"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def photo():
    """A TIFF, which the browser itself cannot read."""
    Image.fromarray(make_synthetic_pixels(1)[0]).resize((90, 60)).save("moth.tif")
    return Path("moth.tif")


def test_overlay_slider_outputs_and_downloads(browser, small_graph_path, photo):
    with Detector(small_graph_path) as detector:
        maps = detector.maps(photo)
    with run_test_server(small_graph_path) as url, browser.new_page() as page:
        requested_urls, errors = [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(url)
        page.set_input_files("#file", photo)
        page.wait_for_selector("#result")
        assert "errnet.onnx" in page.inner_text("#model") and "90 × 60" in page.inner_text("#status")
        assert page.inner_text("#status").endswith(" ms")
        assert page.locator("#outputs strong").all_inner_texts() == list(OUTPUTS)
        for name, quantile in (("P_3", 0.3), ("P_3", 0.7), ("P_g", 0.5)):
            threshold = round(float(np.quantile(maps[name], quantile)), 2)
            if name != "P_3":
                page.click(f"#outputs button:has-text('{name}')")
            page.fill("#threshold", str(threshold))
            overlay = np.reshape(page.eval_on_selector("#overlay", READ_PIXELS_SCRIPT), (60, 90, 4))[:, :, :3]
            tinted, is_unambiguous = (
                (overlay != read_image_array(photo)).any(axis=2),
                np.abs(maps[name] - threshold) > 0.003,
            )
            assert 0 < tinted.mean() < 1 and np.array_equal(
                tinted[is_unambiguous], maps[name][is_unambiguous] > threshold
            )
        for kind in ("mask", "binary", "cutout"):
            with page.expect_download() as download:
                page.click(f"[data-kind={kind}]")
            expected = send_request(url, f"/mask?kind={kind}&threshold={threshold}", photo.read_bytes())[1]
            assert download.value.suggested_filename == f"moth.{kind}.png"
            assert np.array_equal(read_image_array(download.value.path()), read_image_array(io.BytesIO(expected)))
        assert not errors and all(address.startswith((url, "data:", "blob:")) for address in requested_urls)


def test_token_drop_paste_and_a_bad_photo_on_a_phone(browser, small_graph_path, photo):
    phone = {"viewport": {"width": 340, "height": 700}, "is_mobile": True, "has_touch": True}
    with run_test_server(small_graph_path, token="secret") as url, browser.new_page(**phone) as page:
        page.goto(url)
        for token, selector in (
            ("wrong", "#problem:has-text('not this server')"),
            ("secret", "#model:has-text('fp32')"),
        ):
            page.fill("#token", token)
            page.press("#token", "Enter")
            page.wait_for_selector(selector)
        for event_type in ("drop", "paste"):
            name = f"<b>{event_type}{'x' * 80}.tif"
            page.evaluate(DISPATCH_FILE_SCRIPT, [event_type, name, list(photo.read_bytes())])
            page.wait_for_selector("#result")
            assert page.inner_text("#status").startswith(name)
            assert page.evaluate("document.documentElement.scrollWidth") <= 340
        page.evaluate(DISPATCH_FILE_SCRIPT, ["drop", "notes.txt", [1, 2, 3]])
        assert "not one of JPEG" in page.wait_for_selector("#problem").inner_text() and page.is_hidden("#result")
