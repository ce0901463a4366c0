"""CPU time of each step of the image path, on a folder of JPEG photographs."""

import argparse
import time
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from dataserver import native
from dataserver.ops.base import Draws, Op
from dataserver.ops.geometry import Geometry
from dataserver.ops.rotation import rotation
from dataserver_client.common.augmenting import FILTERS, affine_packed, packed, unpacked
from dataserver_client.common.instructions import Opcode
from dataserver_client.transforms import RandomResizedCrop

SIZE = (224, 224)
TURN = rotation(20, SIZE)[0]
INSTRUCTIONS = {
    "contrast": packed(Opcode.CONTRAST, SIZE, reals=[1.3]),
    "saturation": packed(Opcode.SATURATION, SIZE, reals=[1.3]),
    "hue": packed(Opcode.HUE, SIZE, [20]),
    "equalize": packed(Opcode.EQUALIZE, SIZE),
    "sharpness": packed(Opcode.SHARPNESS, SIZE, reals=[1.3]),
    "blur, sigma 1": packed(Opcode.GAUSSIAN_BLUR, SIZE, [11, 11], [1]),
    **{f"turn, {name}": affine_packed(TURN, SIZE, name, [0]) for name in FILTERS},
    "shear, bicubic": affine_packed((1, 0.09, 0, 0, 1, 0), SIZE, "bicubic", [0]),
}


def report(name, work, items):
    rounds = []
    for _ in range(3):
        began = time.process_time()
        for item in items:
            work(item)
        rounds.append((time.process_time() - began) / len(items))
    print(f"{name:24}{min(rounds) * 1e6:7.0f} µs")


def random_boxes(files):
    geometry = Geometry(np.array([simplejpeg.decode_jpeg_header(data)[1::-1] for data in files]))
    op = Op.of(RandomResizedCrop(SIZE), (0,))
    op.apply(op.sample_params(Draws(np.arange(len(files)), 0).of(op), geometry.sizes), geometry)
    return geometry.stages[0].box.tolist()


def report_instruction(name, instruction, images):
    planes = [np.stack(image.split()).transpose(1, 2, 0)[None] for image in images]
    target, program = np.empty_like(planes[0]), unpacked([instruction])[None]
    report(name, lambda source: native.run_instructions(source, target, program), planes)
    if program["op"] != Opcode.GAUSSIAN_BLUR:
        report("  by Pillow", lambda image: native.apply_to_pil(image, program[0, 0]), images)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.rglob("*"))
    files = [path.read_bytes() for path in paths if path.suffix.lower() in (".jpg", ".jpeg")]
    if not files:
        parser.error("the folder holds no .jpg or .jpeg file")
    cases = list(zip(files, map(native.jpeg_marks, files), random_boxes(files), strict=True))
    marked = [(data, marks, *box) for data, marks, box in cases if marks]
    splices = [spliced[0] for case in marked if (spliced := native.jpeg_splice(*case))]
    print(f"{native.MODE}: {len(files)} files, {len(marked)} marked, {len(splices)} spliced")
    report("full decode", simplejpeg.decode_jpeg, files)
    if splices:
        print(f"{'marks':24}{np.mean([len(case[1]) for case in marked]):7.0f} bytes")
        report("walk for marks", native.jpeg_marks, files)
        report("splice", lambda case: native.jpeg_splice(*case), marked)
        report("decode the splice", simplejpeg.decode_jpeg, splices)
    crops = [simplejpeg.decode_jpeg(data)[y : y + h, x : x + w] for data, _, (x, y, w, h) in cases]
    planar = np.empty((3, *SIZE), np.uint8).transpose(1, 2, 0)
    report("resize", lambda crop: native.resize(crop, planar, SIZE, (0, 0), "bilinear"), crops)
    images = [Image.fromarray(crop) for crop in crops]
    report("Pillow's resize", lambda image: image.resize(SIZE, Image.Resampling.BILINEAR), images)
    small = [image.resize(SIZE) for image in images[:20]]
    for name, instruction in INSTRUCTIONS.items():
        report_instruction(name, instruction, small)


if __name__ == "__main__":
    main()
