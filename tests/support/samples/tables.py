"""Lists and tables of paths."""

import json

import pyarrow as pa
from pyarrow import parquet

from support.data import image_file, picture


def write(folder):
    (folder := folder / "lists").joinpath("scans").mkdir(parents=True)
    for number in range(2):
        (folder / f"scans/scan_{number}.png").write_bytes(image_file(picture(number, 9, 8), "png"))
    (folder / "train.txt").write_text("scans/scan_0.png 0\nscans/scan_1.png 1\n")
    (folder / "train.csv").write_text("id,diagnosis,age,site\nscan_0,2,31.5,arm\nscan_1,0,64,leg\n")
    columns = {"path": ["scan_0.png", "scan_1.png"], "diagnosis": [2, 0]}
    parquet.write_table(pa.table(columns), folder / "train.parquet")
    objects = {"bbox": [[1, 2, 3, 4]], "category": [7]}
    rows = [{"file_name": f"scans/scan_{n}.png", "text": "a", "objects": objects} for n in range(2)]
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
