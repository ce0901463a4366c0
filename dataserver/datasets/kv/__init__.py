"""Key-value databases that other tools than Caffe write: one file a layout."""

from functools import partial

from dataserver.datasets.context import USUAL_SETTINGS, Format
from dataserver.datasets.kv import basicsr, lsun, mmocr, raw, scene_text, stylegan2, tensorpack

# Metadata keys are surer signs than values, so those layouts come first.
FORMATS = {
    scene_text.NAME: Format(scene_text.recognises, scene_text.open_scene_text),
    mmocr.NAME: Format(mmocr.recognises, mmocr.open_mmocr),
    stylegan2.NAME: Format(
        stylegan2.recognises, stylegan2.open_stylegan2, settings=(*USUAL_SETTINGS, "size")
    ),
    "tensorpack": Format(tensorpack.is_tensorpack, partial(tensorpack.open_lists, "tensorpack")),
    "folder2lmdb": Format(tensorpack.is_folder2lmdb, partial(tensorpack.open_lists, "folder2lmdb")),
    basicsr.NAME: Format(basicsr.recognises, basicsr.open_basicsr),
    lsun.NAME: Format(lsun.recognises, lsun.open_lsun),
    "raw": Format(None, raw.open_raw),
}
