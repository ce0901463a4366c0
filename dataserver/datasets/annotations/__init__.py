"""Images with the annotations of a detection dataset: COCO, YOLO and VOC."""

from dataserver.datasets.annotations import coco, voc, yolo
from dataserver.datasets.context import USUAL_SETTINGS, Format

_SETTINGS = (*USUAL_SETTINGS, "split")

FORMATS = {
    "coco": Format(coco.recognises, coco.open_coco, settings=_SETTINGS),
    "yolo": Format(yolo.recognises, yolo.open_yolo, settings=_SETTINGS),
    "voc": Format(voc.recognises, voc.open_voc, settings=_SETTINGS),
}
