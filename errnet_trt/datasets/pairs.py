"""Dataset layout detection: locate the images and masks of an extracted dataset, and pair them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from ..errors import Refusal
from ..images.decoding import IMAGE_SUFFIXES
from ..system.directories import is_system_file, walk_files
from ..system.progress import log

_IMAGES = re.compile(r"imgs?|images?|original", re.I)
_MASKS = re.compile(r"gts?|gt_object|masks?|ground[ _-]?truth", re.I)
_EDGES = re.compile(r"gt_edges?|edges?", re.I)
_LABELS = re.compile(rf"{_MASKS.pattern}|{_EDGES.pattern}|gt_.*", re.I)
_LABEL_SUFFIX = re.compile(r"[ ._-](mask|gt|ground_?truth|seg|segmentation|label|annotation|lesion)s?(_\d)?$")
"""As in `a_mask.png` for `a.jpg`."""
_SPLITS = {name: re.compile(rf"{name}(ing)?[ _-]?((data)?set)?", re.I) for name in ("train", "test")}
_ANY_SPLIT = re.compile("|".join(pattern.pattern for pattern in _SPLITS.values()), re.I)
_COD10K = re.compile(r"COD10K-(?:Non)?CAM-\d+-([A-Za-z]+)-\d+-([^-]+)-", re.I)
_FileList = tuple[Path, list[Path], Callable[[Path], str]]
"""A directory, its files, and the function that returns a file's pairing key."""


@dataclass(frozen=True)
class Pair:
    source: Path
    """An image or a saved map."""
    mask: Path
    edge: Path | None = None

    def __str__(self) -> str:
        return str(self.source)


@dataclass(frozen=True)
class Pairing:
    pairs: tuple[Pair, ...]
    unpaired: tuple[Path, ...]
    non_camouflaged: int
    """Number of COD10K NonCAM masks, which the benchmark excludes."""


def get_superclass(path: Path) -> str | None:
    return match[1] if (match := _COD10K.match(path.name)) else None


def get_category(path: Path) -> str:
    return match[2] if (match := _COD10K.match(path.name)) else str(path.parent)


def _is_non_camouflaged(path: Path) -> bool:
    return path.name.lower().startswith("cod10k-noncam-")


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_system_file(path.name))


def _find_child(directory: Path, pattern: re.Pattern[str]) -> Path | None:
    matches = [path for path in _list_subdirectories(directory) if pattern.fullmatch(path.name)]
    if len(matches) > 1:
        raise Refusal(f"{directory} has both {matches[0].name} and {matches[1].name}. Rename the unused one.")
    return matches[0] if matches else None


def _list_images(directory: Path, skip: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    return [path for path in walk_files(directory, skip) if path.suffix.lower() in IMAGE_SUFFIXES]


def _has_images(directory: Path) -> bool:
    return any(path.suffix.lower() in IMAGE_SUFFIXES and not is_system_file(path.name) for path in directory.iterdir())


def _select_split(directory: Path, split: str) -> Path:
    """Return the subdirectory for `split`, or `directory` if it has none. Reject one that has only the other split."""
    if not directory.is_dir():
        raise Refusal(f"There is no directory at {directory}.")
    if subdirectory := _find_child(directory, _SPLITS[split]):
        return subdirectory
    other_splits = [subdirectory for pattern in _SPLITS.values() if (subdirectory := _find_child(directory, pattern))]
    if other_splits and not _list_images(directory, lambda path: path in other_splits):
        raise Refusal(f"{directory} has no {split.title()} directory. To use {other_splits[0]}, pass its path.")
    return directory


def _resolve_root(root: Path, split: str) -> Path:
    """Descend into `split`, and through the single directories that archives wrap a dataset in."""
    directory = _select_split(root, split)
    children = _list_subdirectories(directory)
    if len(children) == 1 and not _has_images(directory) and not _LABELS.fullmatch(children[0].name):
        return _resolve_root(children[0], split)
    return directory


def find_images(root: Path, split: str) -> list[Path]:
    """Return the images in a directory or in one `split` of a dataset, excluding label directories."""
    directory = _resolve_root(root, split)
    if _LABELS.fullmatch(directory.resolve().name):
        raise Refusal(f"{directory} is a mask directory. Pass the image directory or the dataset root.")
    if _find_child(directory, _MASKS) and (image_directory := _find_child(directory, _IMAGES)):
        directory = _select_split(image_directory, split)
    other_split = _SPLITS["test" if split == "train" else "train"]
    paths = _list_images(directory, lambda path: bool(_LABELS.fullmatch(path.name) or other_split.fullmatch(path.name)))
    if not paths:
        raise Refusal(f"There are no photos in {directory}. Valid suffixes: {' '.join(sorted(IMAGE_SUFFIXES))}.")
    paths = _separate_labels(paths)[0]
    return list(filterfalse(_is_non_camouflaged, paths)) or paths


def _get_stem(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem).casefold()


def _get_base_stem(path: Path) -> str:
    return _LABEL_SUFFIX.sub("", _get_stem(path))


def _separate_labels(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Split `files` into images and labels, where a label is next to its image and differs by a suffix."""
    suffixed = {path for path in files if _get_stem(path) != _get_base_stem(path)}
    image_keys = {(path.parent, _get_stem(path)) for path in files if path not in suffixed}
    labels = {path for path in suffixed if (path.parent, _get_base_stem(path)) in image_keys}
    return [path for path in files if path not in labels], [path for path in files if path in labels]


def _select_key_function(labels: list[Path], sources: list[Path]) -> Callable[[Path], str]:
    """Return the key function that strips label suffixes if that matches more `labels` to `sources`."""
    stems = set(map(_get_stem, sources))
    return max((_get_stem, _get_base_stem), key=lambda get_key: len(stems.intersection(map(get_key, labels))))


def _index_files(file_lists: list[_FileList]) -> list[dict[str, Path]]:
    """Index each file list by stem or, if stems repeat across subdirectories, by subdirectory and stem."""
    is_nested = any(len(set(map(get_key, files))) < len(files) for _, files, get_key in file_lists)
    indexes = []
    for directory, files, get_key in file_lists:
        groups = defaultdict(list)
        for path in files:
            groups[f"{path.parent.relative_to(directory) if is_nested else ''}/{get_key(path)}"].append(path)
        if group := next((paths for paths in groups.values() if len(paths) > 1), None):
            raise Refusal(f"Cannot pair {group[0]} and {group[1]}: duplicate stem. Remove or rename one.")
        indexes.append({key: group[0] for key, group in groups.items()})
    return indexes


def _has_splits(directory: Path) -> bool:
    """Return whether any subdirectory is a split, which must not be mixed with the others."""
    parts = {part for path in _list_images(directory) for part in path.parent.relative_to(directory).parts}
    return any(map(_ANY_SPLIT.fullmatch, parts))


def _find_directories(root: Path, split: str, allow_masks_only: bool) -> tuple[Path | None, Path, Path | None]:
    """Return the image, mask and edge directories."""
    directory = _resolve_root(root, split)
    images = _find_child(directory, _IMAGES)
    if not _find_child(directory, _MASKS):  # `root` may be the image directory, such as `Images/Test`.
        resolved = directory.resolve()
        candidate = resolved.parent if _ANY_SPLIT.fullmatch(resolved.name) else resolved
        if _IMAGES.fullmatch(candidate.name) and _find_child(candidate.parent, _MASKS):
            directory, images = candidate.parent, directory
            split = "train" if _SPLITS["train"].fullmatch(resolved.name) else split
        elif not images and _separate_labels(_list_images(directory))[1] and not _has_splits(directory):
            return directory, directory, None
        elif allow_masks_only and _has_images(directory):
            return None, directory, None
    masks = _find_child(directory, _MASKS)
    if not masks or not (images or allow_masks_only):
        contents = ", ".join(path.name for path in _list_subdirectories(directory)[:8]) or "no subdirectories"
        expected = "Imgs, Image or images next to GT, GT_Object or masks"
        raise Refusal(f"{directory} is not a dataset: it has {contents}; expected {expected}.")
    return images and _select_split(images, split), _select_split(masks, split), _find_child(directory, _EDGES)


def _get_dataset_name(masks: Path) -> str:
    """Return the name of the nearest ancestor that is not a standard subdirectory, plus the split if it is train."""
    parts = Path(os.path.abspath(masks)).parts  # noqa: PTH100
    generic = _LABELS, _IMAGES, _ANY_SPLIT
    start = max(index for index, part in enumerate(parts) if not any(pattern.fullmatch(part) for pattern in generic))
    return "/".join([parts[start], *filter(_SPLITS["train"].fullmatch, parts[start:])])


def _find_dataset_roots(root: Path, split: str, allow_masks_only: bool) -> dict[Path, Path]:
    """Map the mask directory of every dataset in `root` to that dataset's root."""
    try:
        return {_find_directories(root, split, allow_masks_only)[1]: root}
    except Refusal:
        roots, errors = {}, []
        for directory in _list_subdirectories(_resolve_root(root, split)):
            if _ANY_SPLIT.fullmatch(directory.name):  # Never use the other split.
                continue
            try:
                roots[_find_directories(directory, split, allow_masks_only)[1]] = directory
            except Refusal as error:
                errors.append(error)
        if not roots:
            raise
    for reason in errors:
        log.warning("Skipped: %s", reason)
    return roots


def find_datasets(roots: Iterable[Path], split: str, allow_masks_only: bool) -> dict[str, Path]:
    """Map dataset names to roots, searching inside any root that is not a dataset. Duplicate names become paths."""
    datasets = {
        masks.resolve(): (_get_dataset_name(masks), dataset_root)
        for root in roots
        for masks, dataset_root in _find_dataset_roots(root, split, allow_masks_only).items()
    }
    names = [name for name, _ in datasets.values()]
    return {name if names.count(name) == 1 else str(root): root for name, root in datasets.values()}


def find_map_directory(directory: Path, name: str, is_only_dataset: bool) -> Path:
    """Return the subdirectory `name` of `directory` or, if `is_only_dataset`, `directory` itself."""
    subdirectory = _find_child(directory, re.compile(re.escape(name), re.I)) if directory.is_dir() else directory
    if not subdirectory and not is_only_dataset:
        raise Refusal(f"{directory} has no subdirectory named {name}. --maps needs one subdirectory per dataset.")
    return subdirectory or directory


def _exclude_files(files: Iterable[Path], stems: set[str]) -> list[Path]:
    camouflaged = filterfalse(_is_non_camouflaged, files)
    return [path for path in camouflaged if stems.isdisjoint([_get_stem(path), _get_base_stem(path)])]


def find_pairs(root: Path, split: str, maps: Path | None = None) -> Pairing:
    """Pair every mask by stem with its image, or with its map in `maps`."""
    images, masks, edges = _find_directories(root, split, allow_masks_only=maps is not None)
    if maps and not maps.is_dir():
        raise Refusal(f"There is no map directory at {maps}.")
    sources = maps or images
    assert sources
    excluded: set[str] = set()
    if images and _IMAGES.fullmatch((parent := images.resolve().parent).name):  # One flat GT serves every split.
        excluded = set(map(_get_stem, _list_images(parent))) - set(map(_get_stem, _list_images(images)))
    all_sources, all_masks, all_edges = _list_images(sources), _list_images(masks), _list_images(edges) if edges else []
    if images == masks:
        sibling_images, all_masks = _separate_labels(all_masks)
        all_sources = all_sources if maps else sibling_images
    file_lists: list[_FileList] = [(sources, _exclude_files(all_sources, excluded), _get_stem)]
    for directory, labels in ((masks, all_masks), (edges or masks, all_edges)):
        file_lists.append((directory, _exclude_files(labels, excluded), _select_key_function(labels, all_sources)))
    source_index, mask_index, edge_index = _index_files(file_lists)
    keys = [key for key in mask_index if key in source_index]
    pairs = tuple(Pair(source_index[key], mask_index[key], edge_index.get(key)) for key in keys)
    unpaired = tuple((source_index | mask_index)[key] for key in sorted(source_index.keys() ^ mask_index.keys()))
    if not pairs:
        example = f", such as {unpaired[0].name}" if unpaired else ""
        raise Refusal(f"No file in {sources} has the same stem as one in {masks}{example}.")
    return Pairing(pairs, unpaired, sum(map(_is_non_camouflaged, all_masks)))
