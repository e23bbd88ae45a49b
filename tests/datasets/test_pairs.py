from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from errnet_trt import Refusal
from errnet_trt.datasets.masks import read_ground_truth, read_mask
from errnet_trt.datasets.pairs import Pair, find_images, find_pairs


def create_files(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()
    return Path("set")


def find_pair_names(root, split="test", maps=None):
    pairing = find_pairs(Path(root), split, maps and Path(maps))
    return [(pair.source.name, pair.mask.name) for pair in pairing.pairs], [path.name for path in pairing.unpaired]


@pytest.mark.parametrize("images", ["Imgs", "image", "IMAGES"])
@pytest.mark.parametrize("masks", ["GT", "gt_object", "Masks"])
@pytest.mark.parametrize("prefix", ["", "unzipped/again/"])
def test_pairs_by_stem_and_lists_unpaired_files(images, masks, prefix):
    files = [f"{images}/{name}" for name in ("a.JPG", "b.jpg", "c.jpg", "._c.jpg", "Thumbs.db")]
    root = create_files(*(prefix + name for name in [*files, f"{masks}/A.png", f"{masks}/c.png", f"{masks}/d.png"]))
    assert find_pair_names(root) == ([("a.JPG", "A.png"), ("c.jpg", "c.png")], ["b.jpg", "d.png"])
    assert [path.name for path in find_images(root, "train")] == ["a.JPG", "b.jpg", "c.jpg"]


def test_cod10k_root():
    names = {"Train": "COD10K-CAM-1-Aquatic-3-Crab-1", "Test": "COD10K-CAM-1-Aquatic-3-Crab-2"}
    root = create_files(
        "Info/CAM_test.txt",
        *(
            f"{split}/{directory}/{stem}.png"
            for split, name in names.items()
            for directory in ("Image", "GT_Object", "GT_Edge", "GT_Instance")
            for stem in (name, name.replace("CAM", "NonCAM"))
        ),
    )
    for path in (root, root / "Test", root / "Test/Image"):
        pairing = find_pairs(path, "test")
        assert [pair.mask.resolve() for pair in pairing.pairs] == [
            root.resolve() / f"Test/GT_Object/{names['Test']}.png"
        ]
        assert (len(pairing.pairs), pairing.non_camouflaged, pairing.unpaired) == (1, 1, ())
    assert find_pairs(root, "train").pairs[0].edge == root / f"Train/GT_Edge/{names['Train']}.png"
    assert find_images(root, "train") == [root / f"Train/Image/{names['Train']}.png"]
    with pytest.raises(Refusal, match="mask directory"):
        find_images(root / "Train/GT_Object", "train")


def test_camo_splits_use_one_flat_gt_directory():
    root = create_files("Images/Train/a.jpg", "Images/Test/b.jpg", "GT/a.png", "GT/b.png", "GT/z.png", "../maps/b.png")
    assert find_pair_names(root) == find_pair_names(root / "Images/Test") == ([("b.jpg", "b.png")], ["z.png"])
    assert find_pair_names(root, "train") == ([("a.jpg", "a.png")], ["z.png"])
    assert find_pair_names(root, maps="maps") == ([("b.png", "b.png")], ["z.png"])
    assert find_images(root, "train") == [root / "Images/Train/a.jpg"]


def test_maps_pair_with_mask_only_directory():
    assert find_pair_names(create_files("a.png", "b.png", "../maps/a.jpg"), maps="maps") == (
        [("a.jpg", "a.png")],
        ["b.png"],
    )


def test_duplicate_stems_pair_by_subdirectory():
    root = create_files(*(f"{directory}/{patient}/1.png" for directory in ("images", "masks") for patient in "pq"))
    assert [(pair.source.parent.name, pair.mask.parent.name) for pair in find_pairs(root, "train").pairs] == [
        ("p", "p"),
        ("q", "q"),
    ]


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        (["Imgs/a.jpg", "Imgs/a.png", "GT/a.png"], "test", "duplicate stem"),
        (["Imgs/a.jpg", "GT/b.png"], "test", "No file"),
        (["CAMO/Imgs/a.jpg", "NC4K/Imgs/a.jpg"], "test", "it has CAMO, NC4K"),
        (["Test/Imgs/a.jpg", "Test/GT/a.png"], "train", "no Train directory"),
    ],
)
def test_invalid_layout_is_rejected(files, split, message):
    with pytest.raises(Refusal, match=message):
        find_pairs(create_files(*files), split)


MASK = np.kron([[0, 1], [1, 0], [0, 0]], np.ones((16, 16), np.uint8)).astype(np.uint8)


def create_palette_image(indices, *colors):
    image = Image.frombytes("P", indices.shape[::-1], indices.tobytes())
    image.putpalette([value for color in colors for value in color])
    return image


@pytest.mark.parametrize(
    ("name", "image"),
    {
        "rgb.png": Image.fromarray(MASK * 255).convert("RGB"),
        "lossy.jpg": Image.fromarray(MASK * 255),
        "bits.png": Image.fromarray(MASK.astype(bool)),
        "ones.png": Image.fromarray(MASK),
        "16-bit ones.png": Image.fromarray(MASK.astype(np.uint16)),
        "16-bit.tif": Image.fromarray(MASK.astype(np.uint16) * 65535),
        "gray edges.png": Image.fromarray(MASK + np.uint8(128)),
        "palette.png": create_palette_image(MASK, (0, 0, 0), (128, 0, 0)),
        "alpha.png": Image.fromarray(np.dstack([MASK * 0 + 255] * 3 + [MASK * 255])),
    }.items(),
)
def test_read_mask_encodings(name, image):
    image.save(name)
    assert np.array_equal(read_mask(Path(name)), MASK)


def test_multi_label_mask_is_rejected():
    Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2)).save("m.png")
    with pytest.raises(Refusal, match="several gray levels"):
        read_mask(Path("m.png"))


def test_train_split_excludes_subdirectory_named_test():
    assert [path.name for path in find_images(create_files("north/a.jpg", "test/b.jpg"), "train")] == ["a.jpg"]


@pytest.mark.parametrize("suffix", ["_mask", "_gt", "_Segmentation", "-label", ".mask"])
def test_label_suffix_is_stripped(suffix):
    root = create_files("Imgs/a.jpg", "Imgs/b.jpg", f"GT/a{suffix}.png", f"GT/c{suffix}.png", "../maps/a.png")
    assert find_pair_names(root) == ([("a.jpg", f"a{suffix}.png")], ["b.jpg", f"c{suffix}.png"])
    assert find_pair_names(root, maps="maps") == ([("a.png", f"a{suffix}.png")], [f"c{suffix}.png"])


@pytest.mark.parametrize("suffix", ["", "_mask"])
def test_image_stem_ending_in_mask_is_paired(suffix):
    root = create_files("Imgs/face.jpg", "Imgs/face_mask.jpg", f"GT/face{suffix}.png", f"GT/face_mask{suffix}.png")
    assert sorted(find_pair_names(root)[0]) == [
        ("face.jpg", f"face{suffix}.png"),
        ("face_mask.jpg", f"face_mask{suffix}.png"),
    ]


def test_labels_in_image_directory_are_paired():
    root = create_files("p/a.png", "p/a_mask.png", "q/b.png", "q/b_mask.png", "q/c.png", "../maps/a.png")
    assert find_pair_names(root) == ([("a.png", "a_mask.png"), ("b.png", "b_mask.png")], ["c.png"])
    assert find_pair_names(root, maps="maps") == ([("a.png", "a_mask.png")], ["b_mask.png"])
    assert [path.name for path in find_images(root, "train")] == ["a.png", "b.png", "c.png"]
    with pytest.raises(Refusal, match="duplicate stem"):
        find_pair_names(create_files("p/a_mask_1.png"))


BLOB = cv2.circle(np.zeros((60, 80), np.uint8), (40, 30), 16, 1, -1)
RING = cv2.dilate(BLOB, np.ones((7, 7), np.uint8)) - BLOB
BLACK, WHITE, RED, PURPLE, YELLOW = (0, 0, 0), (255, 255, 255), (200, 0, 0), (68, 1, 84), (253, 231, 37)


@pytest.mark.parametrize("colors", [(WHITE, RED), (PURPLE, YELLOW), (YELLOW, PURPLE), (BLACK, (0, 0, 9))])
@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_read_mask_with_colored_background(colors, mode):
    create_palette_image(BLOB, *colors).convert(mode).save("m.png")
    assert np.array_equal(read_mask(Path("m.png")), BLOB)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (create_palette_image(BLOB, WHITE, BLACK), BLOB),
        (create_palette_image(1 - BLOB, WHITE, BLACK), BLOB),
        (create_palette_image(BLOB * 0, PURPLE, YELLOW), BLOB * 0),
        (create_palette_image(BLOB * 0, WHITE, RED), BLOB * 0),
        (Image.fromarray(np.dstack([255 - BLOB * 255] * 3 + [BLOB * 255])), BLOB),
        (Image.fromarray(blurred := cv2.GaussianBlur(BLOB * 255, (0, 0), 2)), blurred > 128),
    ],
)
def test_read_mask_palette_alpha_and_soft_edges(image, expected):
    image.save("m.png")
    assert np.array_equal(read_mask(Path("m.png")), expected)


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(BLOB + RING * 255),
        Image.fromarray(BLOB * 255 + RING * 128),
        Image.fromarray(BLOB + RING.astype(np.uint16) * 65535),
        create_palette_image(BLOB + RING * 2, BLACK, RED, (224, 224, 192)),
        create_palette_image(BLOB + RING * 2, BLACK, (1, 1, 1), WHITE),
        create_palette_image(MASK, WHITE, BLACK),
        Image.linear_gradient("L"),
    ],
)
def test_ambiguous_foreground_is_rejected(image):
    image.save("m.png")
    with pytest.raises(Refusal, match="foreground is ambiguous"):
        read_mask(Path("m.png"))


def test_scaled_mask_is_accepted_and_rotated_mask_is_rejected():
    Image.fromarray(BLOB).save("m.png")
    pair = Pair(Path("a.jpg"), Path("m.png"))
    for size in [(80, 60), (160, 120), (352, 352), (50, 100)]:
        assert np.array_equal(read_ground_truth(pair, size), BLOB)
    for size in [(60, 80), (300, 400)]:
        with pytest.raises(Refusal, match="Rotate one of them"):
            read_ground_truth(pair, size)
