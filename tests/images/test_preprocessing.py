import io
import random
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from errnet_trt import Refusal
from errnet_trt.datasets.synthetic import generate_synthetic_image
from errnet_trt.images.preprocessing import (
    load_input_pixels,
    load_upright_pixels,
    preprocess_image,
    resize_map,
    to_gray_levels,
    to_model_input,
)
from tests.support.media import build_icc_profile, encode_tiff, to_hdr_signal, to_linear

REFERENCE = Image.fromarray(generate_synthetic_image(1)[0]).resize((120, 80))
GRAY = REFERENCE.convert("L")


def measure_error(photo, reference=REFERENCE):
    (actual, size), (expected, _) = load_input_pixels(photo), load_input_pixels(reference)
    assert size == reference.size
    return np.abs(actual.astype(int) - expected).mean()


def test_input_matches_normalized_pillow_resize():
    resized = np.asarray(REFERENCE.resize((352, 352), Image.Resampling.BILINEAR))
    expected = (resized / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(
        to_model_input(load_input_pixels(REFERENCE)[0], "float"), expected.transpose(2, 0, 1), atol=1e-6
    )


@pytest.mark.parametrize("size", [(1, 1), (176, 176), (500, 37)])
def test_resize_map_matches_pytorch(size):
    torch = pytest.importorskip("torch")
    values = np.random.default_rng(0).random((352, 352), np.float32)
    expected = torch.nn.functional.interpolate(torch.tensor(values)[None, None], size[::-1], mode="bilinear")[0, 0]
    np.testing.assert_allclose(resize_map(values, size), expected, atol=1e-4)
    assert to_gray_levels(np.array([[0.0019, 0.002, 0.999]], np.float32)).tolist() == [[0, 1, 255]]


TRANSPOSE = Image.Transpose
INVERSE_TRANSPOSES = [
    None,
    TRANSPOSE.FLIP_LEFT_RIGHT,
    TRANSPOSE.ROTATE_180,
    TRANSPOSE.FLIP_TOP_BOTTOM,
    TRANSPOSE.TRANSPOSE,
    TRANSPOSE.ROTATE_90,
    TRANSPOSE.TRANSVERSE,
    TRANSPOSE.ROTATE_270,
]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic", "avif"])
def test_exif_orientation_is_applied(orientation, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif")
    exif, transpose = Image.Exif(), INVERSE_TRANSPOSES[orientation - 1]
    exif[0x0112] = orientation
    options = {} if suffix == "tif" else {"quality": 95}
    (REFERENCE if transpose is None else REFERENCE.transpose(transpose)).save(
        f"p.{suffix}", exif=exif.tobytes(), **options
    )
    assert measure_error(f"p.{suffix}") <= (0 if suffix in ("png", "tif") else 3)
    with Image.open(f"p.{suffix}") as image:
        assert measure_error(image) <= 3


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.bmp", REFERENCE, REFERENCE),
        ("gray.png", GRAY, GRAY.convert("RGB")),
        ("gray alpha.png", GRAY.convert("LA"), GRAY),
        ("palette.png", REFERENCE.quantize(), REFERENCE.quantize().convert("RGB")),
        ("alpha.png", REFERENCE.convert("RGBA"), REFERENCE),
        ("cmyk.tif", REFERENCE.convert("CMYK"), REFERENCE),
        ("16-bit.png", Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), GRAY),
        ("16-bit.tif", Image.fromarray(np.asarray(GRAY).astype(">u2") * np.array(257, ">u2")), GRAY),
        ("float.tif", Image.fromarray(np.asarray(GRAY) / np.float32(255)), GRAY),
        ("dot.png", REFERENCE.resize((1, 1)), REFERENCE.resize((1, 1))),
    ],
)
def test_pixel_modes_convert_to_rgb(name, image, expected):
    image.save(name)
    assert measure_error(name, expected) == 0


def test_format_is_detected_from_content():
    REFERENCE.save("really png.jpg", "PNG")
    cv2.imwrite("16-bit.png", np.asarray(REFERENCE)[:, :, ::-1].astype(np.uint16) * 257)
    assert measure_error("really png.jpg") == measure_error(Path("16-bit.png").read_bytes()) == 0


def test_array_inputs_are_validated():
    pixels = np.asarray(REFERENCE)
    assert measure_error(pixels) == measure_error(pixels / 255) == measure_error(np.asfortranarray(pixels)) == 0
    for invalid in (pixels.transpose(2, 0, 1), pixels.astype(np.float32), pixels[:0], pixels.astype(int), 7):
        with pytest.raises(Refusal):
            load_input_pixels(invalid)


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_oversized_image_is_rejected_from_header(side):
    REFERENCE.save("p.png")
    data = Path("p.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(Refusal, match="175 megapixels"):
        load_input_pixels(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF"]), st.floats(0, 0.95))
def test_truncated_file_is_rejected(format, fraction):
    REFERENCE.save(encoded := io.BytesIO(), format)
    with pytest.raises(Refusal):
        load_input_pixels(encoded.getvalue()[: int(fraction * encoded.tell())])


def test_orientation_is_applied_despite_malformed_tags():
    """The resolution tag is a string, which some cameras write and Pillow cannot serialize."""
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72\0\0", 0)
    REFERENCE.transpose(TRANSPOSE.ROTATE_90).save("p.png", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert measure_error("p.png") == 0


def encode_jpeg(image=REFERENCE, **options):
    image.save(encoded := io.BytesIO(), "JPEG", quality=95, **options)
    return encoded.getvalue()


JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("options", [*JPEG_OPTIONS, {"subsampling": 0}, {"subsampling": 1}, {"keep_rgb": True}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_pixels_match_pillow(mode, options):
    data = encode_jpeg(REFERENCE.resize((121, 83)).convert(mode), **options)
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    assert np.array_equal(load_upright_pixels(data), expected)
    assert np.array_equal(load_input_pixels(data)[0], expected.resize((352, 352), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_extraneous_jpeg_bytes_are_ignored(options):
    data = encode_jpeg(**options)
    for offset in (data.index(b"\xff\xdb"), data.index(b"\xff\xda"), len(data) - 2, len(data)):
        for padding in (b"stray bytes, a few", bytes(900)):
            assert measure_error(data[:offset] + padding + data[offset:], Image.open(io.BytesIO(data))) == 0


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("padding", [b"", b"stray"])
def test_corrupt_but_decodable_jpeg_is_rejected(options, padding):
    data = encode_jpeg(REFERENCE.resize((480, 320)), **options).replace(b"\xff\xdb", padding + b"\xff\xdb", 1)
    middle = len(data) // 2
    with pytest.raises(Refusal, match="corrupt"):
        load_input_pixels(Image.open(io.BytesIO(data[:middle] + data[-2:])))
    for tail in (data[-2:], data[middle + 2048 :], bytes(middle), bytes(2048) + data[middle + 2048 :]):
        with pytest.raises(Refusal, match="corrupt"):
            load_input_pixels(data[:middle] + tail)


@pytest.mark.parametrize("profile", [None, build_icc_profile()], ids=["plain", "wide"])
def test_large_jpeg_pixels_match_pillow(profile):
    data = encode_jpeg(REFERENCE.resize((1300, 900)), icc_profile=profile)
    (decoded := Image.open(io.BytesIO(data))).load()
    assert measure_error(data, decoded) == 0 and np.array_equal(load_upright_pixels(data), load_upright_pixels(decoded))


def test_pillow_image_edits_are_preserved():
    edited, drafted = Image.open(io.BytesIO(encode_jpeg())), Image.open(io.BytesIO(encode_jpeg()))
    edited.paste((1, 2, 3), (0, 0, 120, 80))
    drafted.draft("RGB", (60, 40))
    assert (load_upright_pixels(edited) == (1, 2, 3)).all() and load_upright_pixels(drafted).shape == (40, 60, 3)


def test_png_bit_flip_is_rejected():
    REFERENCE.save(encoded := io.BytesIO(), "PNG", compress_level=0)
    for offset in random.Random(0).sample(range(encoded.tell() - 12), 30):
        data = bytearray(encoded.getvalue())
        data[offset] ^= 0x40
        with pytest.raises(Refusal):
            load_input_pixels(data)


def scale_to_uint16(max_value):
    return np.rint(np.asarray(GRAY) * (max_value / 255)).astype("<u2")


def test_tiff_depth_and_polarity_are_read_from_header():
    bits = np.unpackbits(scale_to_uint16(4095).astype(">u2").view(np.uint8).reshape(-1, 2), axis=1)[:, 4:]
    assert measure_error(encode_tiff(np.packbits(bits), GRAY.size, {258: 12}), GRAY) == 0
    assert measure_error(encode_tiff(scale_to_uint16(4095), GRAY.size, {258: 16, 281: 4095}), GRAY) == 0
    assert measure_error(encode_tiff(scale_to_uint16(32767), GRAY.size, {258: 16, 339: 2}), GRAY) == 0
    assert measure_error(encode_tiff(~scale_to_uint16(65535), GRAY.size, {258: 16, 262: 0}), GRAY) == 0
    assert measure_error(encode_tiff(~np.asarray(GRAY), GRAY.size, {258: 8, 262: 0}), GRAY) == 0
    assert (
        measure_error(encode_tiff(1 - np.asarray(GRAY, "<f4") / 255, GRAY.size, {258: 32, 339: 3, 262: 0}), GRAY) == 0
    )


@pytest.mark.parametrize("max_value", [1023, 4095, 16383])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_unscaled_16_bit_data_is_rejected(max_value, suffix, channels):
    values = np.dstack([scale_to_uint16(max_value)] * channels)
    for photo in (values, cv2.imencode(suffix, values)[1].tobytes()):
        with pytest.raises(Refusal, match="12-bit"):
            load_input_pixels(photo)


@pytest.mark.parametrize("tags", [{254: 1}, {50706: 0x0401}])
def test_camera_raw_preview_is_rejected(tags):
    with pytest.raises(Refusal, match="camera raw"):
        load_input_pixels(encode_tiff(np.asarray(GRAY), GRAY.size, {258: 8, **tags}))


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "avif", "heic"])
def test_multi_page_image_is_rejected(suffix):
    REFERENCE.save(f"p.{suffix}", save_all=True, append_images=[REFERENCE.rotate(180)])
    with pytest.raises(Refusal, match="2 pages"):
        load_input_pixels(f"p.{suffix}")


def test_embedded_previews_are_not_counted_as_pages():
    preview = REFERENCE.resize((30, 20))
    REFERENCE.save("p.mpo", save_all=True, append_images=[preview], quality=95)
    preview = preview.copy()
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    REFERENCE.save("p.tif", save_all=True, append_images=[preview])
    assert measure_error("p.tif") == 0 and measure_error("p.mpo") == measure_error(encode_jpeg())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif"])
def test_wide_gamut_profile_is_applied(suffix):
    profile, srgb = build_icc_profile(), ImageCms.createProfile("sRGB")
    converted = ImageCms.profileToProfile(REFERENCE, srgb, io.BytesIO(profile))
    converted.save(f"p.{suffix}", icc_profile=profile, **({} if suffix == "tif" else {"quality": 100}))
    assert measure_error(f"p.{suffix}") < 3 and measure_error(np.asarray(converted)) > 10
    with Image.open(f"p.{suffix}") as image:
        assert measure_error(image) < 3


def test_srgb_gray_lab_and_corrupt_profiles():
    srgb = ImageCms.createProfile("sRGB")
    assert measure_error(encode_jpeg(icc_profile=ImageCms.ImageCmsProfile(srgb).tobytes())) == measure_error(
        encode_jpeg()
    )
    assert measure_error(encode_jpeg(GRAY, icc_profile=build_icc_profile()), GRAY) == measure_error(
        encode_jpeg(GRAY), GRAY
    )
    linear = Image.fromarray(np.rint(to_linear(np.asarray(GRAY)) * 255).astype(np.uint8))
    assert measure_error(encode_jpeg(linear, icc_profile=build_icc_profile(gray=True)), GRAY) < 2
    ImageCms.profileToProfile(REFERENCE, srgb, ImageCms.createProfile("LAB"), outputMode="LAB").save("lab.tif")
    assert measure_error("lab.tif") < 1.5
    with pytest.raises(Refusal, match="profile is corrupt"):
        load_input_pixels(encode_jpeg(icc_profile=build_icc_profile()[:90]))


@pytest.mark.parametrize("transfer", [16, 18])
@pytest.mark.parametrize("suffix", ["HIF", "png", "avif"])
def test_tone_mapped_hdr_matches_sdr(transfer, suffix):
    signal = Image.fromarray(np.rint(to_hdr_signal(np.asarray(REFERENCE), transfer) * 255).astype(np.uint8))
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, transfer, 0, 1]))
    codes = {"color_primaries": 9, "transfer_characteristics": transfer, "chroma": 444, "subsampling": "4:4:4"}
    signal.save(f"p.{suffix}", quality=100, pnginfo=chunks, **codes)
    data = Path(f"p.{suffix}").read_bytes()
    if suffix == "avif":  # Pillow cannot write other codes.
        offset = data.index(b"colrnclx") + 8
        data = data[:offset] + bytes([0, 9, 0, transfer]) + data[offset + 4 :]
    assert measure_error(data) < 3 and measure_error(np.asarray(signal)) > 8


@pytest.mark.parametrize("variant", ["RGBA.png", "RGBA.tif", "LA.png", "P.png", "array"])
def test_transparent_pixels_are_masked_in_input_and_output(variant):
    def preprocess_half_transparent(transparent_color):
        pixels = np.array(REFERENCE.convert("RGBA"))
        pixels[:, 60:] = transparent_color
        if variant == "P.png":
            image = REFERENCE.quantize(255)
            image.putpalette([*image.getpalette(), *[0] * 768][:765] + list(transparent_color[:3]))
            image.paste(255, (60, 0, 120, 80))
            image.save(variant, transparency=255)
        elif variant != "array":
            Image.fromarray(pixels).convert(variant.split(".")[0]).save(variant)
        return preprocess_image(pixels if variant == "array" else variant)

    (pixels, canvas), (other_pixels, _) = (
        preprocess_half_transparent((255, 0, 0, 0)),
        preprocess_half_transparent((0, 0, 255, 0)),
    )
    assert np.array_equal(pixels, other_pixels)
    ones = np.ones((352, 352), np.float32)
    assert canvas.fit_map(ones).mean(0).tolist() == [1] * 60 + [0] * 60
    assert canvas.fit_map(ones, (4, 1)).tolist() == [[1, 1, 0, 0]] and ones.all()


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "true12.tif": "grey",
        "prophoto.jpg": "clean",
        "hdr_pq.HIF": "clean",
        "web.avif": "clean",
        "early_end.jpg": "corrupt",
        "12in16.tif": "12-bit",
        "raw.dng": "camera raw",
    }.items(),
)
def test_real_world_files(shared_directory, name, expected):
    if expected in ("grey", "clean"):
        assert (
            measure_error(
                shared_directory / "inputs/photos" / name, Image.open(shared_directory / f"inputs/{expected}.png")
            )
            < 3
        )
    else:
        with pytest.raises(Refusal, match=expected):
            load_input_pixels(shared_directory / "inputs/photos" / name)


def test_bug_after_decoding_is_not_reported_as_invalid_input(monkeypatch):
    monkeypatch.setattr("errnet_trt.images.preprocessing.fill_transparency", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        preprocess_image(np.zeros((4, 4, 3), np.uint8))
