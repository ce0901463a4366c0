"""Key-value databases in the layouts of tools other than Caffe."""

from functools import partial

from dataserver.datasets.context import USUAL_SETTINGS, Format
from dataserver.datasets.kv import entries, ocr, stylegan2, tensorpack

# Metadata keys identify a layout more surely than values do, so layouts with them come first.
FORMATS = {
    ocr.SCENE_TEXT: Format(ocr.is_scene_text, ocr.open_scene_text),
    ocr.MMOCR: Format(ocr.is_mmocr, ocr.open_mmocr),
    stylegan2.NAME: Format(
        stylegan2.recognises, stylegan2.open_stylegan2, settings=(*USUAL_SETTINGS, "size")
    ),
    "tensorpack": Format(tensorpack.is_tensorpack, partial(tensorpack.open_lists, "tensorpack")),
    "folder2lmdb": Format(tensorpack.is_folder2lmdb, partial(tensorpack.open_lists, "folder2lmdb")),
    "basicsr": Format(entries.is_basicsr, partial(entries.open_images, "basicsr")),
    "lsun": Format(entries.is_lsun, partial(entries.open_images, "lsun")),
    "raw": Format(None, entries.open_raw),
}
