"""Prepares labelled images as one array of pixels, with a list of rows for each split."""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from workers.data import hub
from workers.data.arrays import Draft, Facts, Prepared
from workers.data.files import content_key, find_files, is_costly
from workers.data.image_files import Readers, choose_files, file_readers, hub_readers, linked_files
from workers.data.source import SPLITS, NotHereError, Request, Source
from workers.errors import InputError, located, suggest
from workers.spec.base import digest
from workers.spec.data import ImageData
from workers.spec.settings import ImageSettings, ImageSourceSettings

HELD_FRACTION, MAX_HELD = 0.05, 5000
BLOCK_BYTES = 2**24

Notes = tuple[str, ...]


@dataclass(frozen=True)
class NamedDataSet:
    """A well-known data set on the hub, with its sizes so that `plan` can work offline."""

    repo: str
    side: int
    channels: int
    classes: int


NAMED = {
    "mnist": NamedDataSet("ylecun/mnist", 28, 1, 10),
    "fashion-mnist": NamedDataSet("zalando-datasets/fashion_mnist", 28, 1, 10),
    "cifar-10": NamedDataSet("uoft-cs/cifar10", 32, 3, 10),
    "cifar-100": NamedDataSet("uoft-cs/cifar100", 32, 3, 100),
    "tiny-imagenet": NamedDataSet("zh-plus/tiny-imagenet", 64, 3, 200),
}


def _named_data_set(settings: ImageSourceSettings, request: Request) -> NamedDataSet | None:
    """Return the well-known data set of that name in any spelling, unless a folder has the name."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower()))

    if request.path(settings.dataset).exists() or "/" in settings.dataset:
        return None
    return {letters(name): known for name, known in NAMED.items()}.get(letters(settings.dataset))


def _write_pixels(
    draft: Draft, readers: Readers, size: int | None
) -> tuple[list[str], list[int | str]]:
    """Write all the images, and return each one's split and label."""
    splits, labels, block = [], [], list[NDArray[Any]]()
    first, grey = None, True
    for split in SPLITS:
        for example in (each for read in readers.get(split, ()) for each in read()):
            image = example.image
            if size:
                image = image.resize((size, size), Image.Resampling.BILINEAR)
            first = first or image.size
            if image.size != first:
                raise InputError(
                    f"{example.place}: it has {image.size} pixels, but earlier images have "
                    f"{first}; set `size`"
                )
            pixels = np.asarray(image)
            grey = grey and bool((pixels == pixels[..., :1]).all())
            if len(block) * pixels.size > BLOCK_BYTES:
                draft.append("colour", block, np.uint8)
                block.clear()
            block.append(pixels)
            splits.append(split)
            labels.append(example.label)
    if "train" not in splits:
        raise InputError(
            "no training images; name a folder with IDX files, with tables, or with a subfolder "
            "of images for each class"
        )
    draft.append("colour", block, np.uint8)
    colour = draft.read("colour")
    for part in np.array_split(colour, 1 + colour.size // BLOCK_BYTES):
        draft.append("images", part[..., :1] if grey else part, np.uint8)
    draft.remove("colour")
    return splits, labels


def _split_rows(names: list[str]) -> dict[str, NDArray[np.int64]]:
    """Return each split's rows. Without a test split, as in TinyImageNet, validation becomes it."""
    rows = {split: np.flatnonzero(np.array(names) == split) for split in SPLITS}
    if not len(rows["test"]):
        rows["test"], rows["validation"] = rows["validation"], rows["test"]
    # The legacy generator's stream never changes, so neither does the split.
    train = np.random.RandomState(0).permutation(rows["train"])
    held = max(1, min(round(HELD_FRACTION * len(train)), MAX_HELD))
    for split in ("test", "validation"):
        if not len(rows[split]):
            rows[split], train = np.sort(train[:held]), train[held:]
    if not len(train):
        raise InputError("too few images to hold some out; add more")
    return rows | {"train": train}


def _without_copies(
    rows: dict[str, NDArray[np.int64]], images: NDArray[np.uint8]
) -> dict[str, NDArray[np.int64]]:
    """Keep an image that is in several splits only in the last of them."""
    kept, later = {}, set[bytes]()
    for split in reversed(SPLITS):
        hashes = [hashlib.sha256(images[row].data).digest() for row in rows[split]]
        kept[split] = rows[split][[each not in later for each in hashes]]
        later.update(hashes)
        if not len(kept[split]):
            raise InputError(f"every {split} image is also in a later split; remove the copies")
    return kept


def _write(readers: Readers, size: int | None, draft: Draft) -> Facts:
    splits, labels = _write_pixels(draft, readers, size)
    classes, numbers = np.unique(labels, return_inverse=True)
    unseen = set(labels) - {x for x, split in zip(labels, splits, strict=True) if split == "train"}
    if unseen:
        raise InputError(f'the class "{unseen.pop()}" has no training image; check its spelling')
    if len(classes) < 2:
        raise InputError("there is only one class; name the folder that holds all the classes")
    draft.append("labels", numbers, np.int64)
    images = draft.read("images")
    rows = _without_copies(_split_rows(splits), images)
    copies = len(images) - sum(map(len, rows.values()))
    notes = [f"{copies:,} images are copies of held-out ones, and are left out"] if copies else []
    for split in SPLITS:
        draft.append(split, rows[split], np.int64)
    sample = images[rows["train"][: max(1, BLOCK_BYTES // images[0].size)]].astype(np.float64)
    std = np.maximum(sample.std((0, 1, 2)), 1)
    draft.append("mean_and_spread", [sample.mean((0, 1, 2)), std], np.float32)
    sizes = dict(zip(("height", "width", "channels"), images.shape[1:], strict=True))
    fingerprint = digest(*draft.hashes("images", "labels", *SPLITS))
    return {"fingerprint": fingerprint, "classes": len(classes), "notes": notes, **sizes}


def _from_hub(name: str, settings: ImageSourceSettings, request: Request) -> Prepared:
    dataset = hub.DataSet.parse(name, "")
    if dataset.split:
        raise InputError(f"images are read from all the splits of {name}; drop #{dataset.split}")

    def write(draft: Draft) -> Facts:
        readers, unread = hub_readers(dataset, settings)
        facts = _write(readers, settings.size, draft)
        facts["notes"] += [f'its split "{name}" is not read' for name in unread]
        return facts

    return request.prepare(digest(dataset.key(), *_options(settings)), write, costly=True)


def _from_files(settings: ImageSourceSettings, request: Request) -> tuple[Prepared, Notes]:
    name, path = settings.dataset, request.path(settings.dataset)
    if not path.exists():
        raise InputError(
            f"no folder at {path}, and no data set of that name; {suggest(name, NAMED)}"
        )
    root, found = path if path.is_dir() else path.parent, find_files(name, request.folder)
    files = choose_files(found, settings)
    linked, names = linked_files(files, settings), [str(file.relative_to(root)) for file in files]
    key = digest(content_key(files + linked), names, *_options(settings))
    write = partial(_write, file_readers(root, files, settings), settings.size)
    others = sorted(set(found) - {*files, *linked})
    notes = (f"{len(others):,} other files are not read, such as {others[0]}",) if others else ()
    return request.prepare(key, write, is_costly(files + linked)), notes


def _options(settings: ImageSourceSettings) -> tuple[object, ...]:
    return settings.image_field, settings.label_field, settings.size


def prepare_images(settings: ImageSourceSettings, request: Request) -> tuple[Prepared, Notes]:
    known = _named_data_set(settings, request)
    name = hub.PREFIX + known.repo if known else settings.dataset
    with located("dataset"):
        if name.startswith(hub.PREFIX):
            arrays, notes = _from_hub(name, settings, request), Notes()
        else:
            arrays, notes = _from_files(settings, request)
    return arrays, (*notes, *arrays.facts["notes"])


def image_source(settings: ImageSettings, request: Request) -> Source:
    known = _named_data_set(settings, request)
    try:
        arrays, notes = prepare_images(settings, request)
    except NotHereError:
        sizes = known or NamedDataSet("", 4 * (settings.patch or 1), 3, 2)
        side = settings.size or sizes.side
        facts = {
            "height": side,
            "width": side,
            "channels": sizes.channels,
            "classes": sizes.classes,
        }
        data = _with_patch(facts | {"fingerprint": ""}, settings.patch)
        return Source(data, unknown="content" if known else "sizes")
    return Source(_with_patch(arrays.facts, settings.patch), arrays, notes)


def _with_patch(facts: Facts, patch: int | None) -> ImageData:
    height, width = facts["height"], facts["width"]
    patch = patch or max(1, min(height, width) // 4)
    if height % patch or width % patch:
        fitting = ", ".join(str(n) for n in range(1, height + 1) if not (height % n or width % n))
        raise InputError(
            f"patch: {patch} does not tile {height}×{width} pixels; use {fitting}, or set `size`"
        )
    return ImageData(**{key: facts[key] for key in facts.keys() - {"notes"}}, patch=patch)
