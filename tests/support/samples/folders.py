"""The data of the pages on folders and on combining datasets."""

import json

from support.shards import picture


def write(folder):
    files = {}
    for n in range(4):
        photo, mask = picture(n), picture(n, "PNG")
        files |= {f"captioned/{n}.jpg": photo, f"captioned/{n}.txt": b"a photograph\n"}
        files |= {f"charts/{split}/{n}.jpg": photo for split in ("train", "test")}
        files |= {f"JPEGImages/{n}.jpg": photo, f"SegmentationClass/{n}.png": mask}
        files[f"leftImg8bit/train/ulm/ulm_{n:06}_leftImg8bit.png"] = mask
        for kind in ("color", "instanceIds", "labelIds"):
            files[f"gtFine/train/ulm/ulm_{n:06}_gtFine_{kind}.png"] = mask
    rows = "".join(json.dumps({"file_name": f"{n}.jpg", "title": "Sales"}) + "\n" for n in range(4))
    files |= {f"charts/{split}/metadata.jsonl": rows.encode() for split in ("train", "test")}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
