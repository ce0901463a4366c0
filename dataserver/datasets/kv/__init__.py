"""Key-value databases in the layouts of tools other than Caffe."""

from functools import partial

from dataserver.datasets.context import USUAL_SETTINGS, Format
from dataserver.datasets.kv import mmocr, raw, scene_text, stylegan2, tensorpack, unlabelled

# Metadata keys identify a layout more surely than values do, so layouts with them come first.
FORMATS = {
    scene_text.NAME: Format(scene_text.recognises, scene_text.open_scene_text),
    mmocr.NAME: Format(mmocr.recognises, mmocr.open_mmocr),
    stylegan2.NAME: Format(
        stylegan2.recognises, stylegan2.open_stylegan2, settings=(*USUAL_SETTINGS, "size")
    ),
    "tensorpack": Format(tensorpack.is_tensorpack, partial(tensorpack.open_lists, "tensorpack")),
    "folder2lmdb": Format(tensorpack.is_folder2lmdb, partial(tensorpack.open_lists, "folder2lmdb")),
    "basicsr": Format(unlabelled.is_basicsr, partial(unlabelled.open_images, "basicsr")),
    "lsun": Format(unlabelled.is_lsun, partial(unlabelled.open_images, "lsun")),
    "raw": Format(None, raw.open_raw),
}
