"""The data of the page on annotations."""

from support.annotations import write_coco, write_voc, write_yolo


def write(folder):
    for split in ("train2017", "val2017"):
        write_coco(folder / "coco", name=f"annotations/instances_{split}.json", images=split)
    write_yolo(folder / "helmets")
    write_voc(folder / "VOC2012")
