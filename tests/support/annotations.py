"""Writes small COCO, YOLO and VOC datasets, without using the code under test."""

import json

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 40, 30
CATEGORIES = [{"id": 7, "name": "dog"}, {"id": 1, "name": "cat"}, {"id": 90, "name": "owl"}]
TRIANGLE = [[4.1, 3.3, 20.5, 6.7, 9.9, 18.1]]


def write_image(path, box=(4, 3, 20, 18), size=(WIDTH, HEIGHT), orientation=None):
    """A black picture with one white box, as it is stored."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    exif = Image.Exif()
    exif.update({0x112: orientation} if orientation else {})
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def white_box(pixels):
    """The corners of what is white in an (H, W) or (H, W, C) array."""
    rows, columns = np.nonzero(np.atleast_3d(pixels)[..., 0] > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def coco_document():
    """Image a has a dog and a tiny cat, b has nothing, and c has a crowd of owls."""
    images = [
        {"id": id, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT}
        for id, name in ((9, "a"), (3, "b"), (5, "c"))
    ]
    crowd = {"size": [HEIGHT, WIDTH], "counts": [65, 10, 20, 10, WIDTH * HEIGHT - 105]}
    annotations = [
        {"image_id": 9, "category_id": 7, "bbox": [4, 3, 16, 15], "segmentation": TRIANGLE},
        {"image_id": 5, "category_id": 90, "bbox": [2, 5, 2, 10], "segmentation": crowd},
        {"image_id": 9, "category_id": 1, "bbox": [36, 1, 2.5, 2]},
    ]
    annotations[0] |= {"area": 110.5, "keypoints": [5, 6, 2, 0, 0, 0]}
    annotations[1] |= {"iscrowd": 1}
    annotations[2] |= {"segmentation": [[36, 1, 38.5, 1, 38, 3]], "keypoints": [37, 2, 1]}
    annotations = [{"id": number, **each} for number, each in enumerate(annotations)]
    return {"images": images, "annotations": annotations, "categories": CATEGORIES}


def write_coco(folder, document=None, name="instances.json", images="."):
    for stem in "abc":
        write_image(folder / images / f"{stem}.png")
    return write_text(folder / name, json.dumps(document or coco_document()))


def write_yolo(folder):
    """In train, a has two objects, b an empty file and c none. val has one image."""
    for name in ("train/a", "train/b", "train/c", "val/d"):
        write_image(folder / "images" / f"{name}.png")
    write_text(folder / "labels/train/a.txt", "1 0.3 0.35 0.4 0.5\n0 0.95 0.5 0.100001 0.2\n")
    write_text(folder / "labels/train/b.txt", "")
    write_text(folder / "labels/val/d.txt", "2 0.3 0.35 0.4 0.5\n")
    config = "train: images/train\nval: images/val\ntest:\nnames:\n  0: cat\n  1: dog\n  2: no\n"
    return write_text(folder / "data.yaml", config)


def voc_xml(*objects, size=(WIDTH, HEIGHT)):
    """Each object is a name, four corners, and perhaps more XML."""
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    inner = "".join(
        f"<object>{''.join(more)}<name>{name}</name><bndbox>{corners.format(*box)}</bndbox></object>\n"
        for name, box, *more in objects
    )
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><filename>wrong.jpg</filename>{sides}\n{inner}</annotation>\n"


def write_voc(folder):
    """In train, a has a person and a difficult dog, and b nothing. In val, c has a cat."""
    head = "<part><name>head</name><bndbox><xmin>5</xmin></bndbox></part>"
    dog = "dog", (1.5, 2, 9, 8), "<difficult>1</difficult>"
    files = {"a": [("person", (4, 3, 20, 18), head), dog], "b": [], "c": [("cat", (4, 3, 20, 18))]}
    for name, objects in files.items():
        write_image(folder / "JPEGImages" / f"{name}.jpg")
        write_text(folder / "Annotations" / f"{name}.xml", voc_xml(*objects))
    write_text(folder / "ImageSets/Main/val.txt", "c\n")
    write_text(folder / "ImageSets/Main/dog_train.txt", "a  1\nb -1\n")
    return write_text(folder / "ImageSets/Main/train.txt", "a\nb\n")
