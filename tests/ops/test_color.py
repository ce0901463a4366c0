import numpy as np
import pytest
from PIL import Image

from dataserver.codecs.base import ArrayImage
from dataserver.ops.color import recolor, recolor_column
from dataserver_client import transforms as T
from dataserver_client.errors import UsageError
from support.transforming import transformed

RGB = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
GREY = np.asarray(Image.fromarray(RGB).convert("L"))[..., None]
FORMS = {"rgb": RGB, "bgr": RGB[..., ::-1], "gray": GREY}


@pytest.mark.parametrize("wanted", FORMS)
@pytest.mark.parametrize("stored", ["rgb", "bgr"])
@pytest.mark.parametrize("alpha", [False, True])
def test_colours_equal_pillows_as_arrays_and_as_images(stored, wanted, alpha):
    pixels = np.concatenate([FORMS[stored], GREY], axis=2) if alpha else FORMS[stored]
    for column in pixels[None], [ArrayImage(pixels)]:
        ((made,),) = transformed([T.CenterCrop(20)], image=recolor_column(column, stored, wanted))
        np.testing.assert_array_equal(made, FORMS[wanted][10:30, 15:35], strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f4"])
def test_grey_survives_a_round_trip(dtype):
    grey = GREY.astype(dtype) * (257 if dtype == "u2" else 1)
    repeated = recolor(grey, "gray", "rgb")
    assert np.array_equal(repeated, grey.repeat(3, axis=2))
    for pixels in repeated, repeated.copy():
        np.testing.assert_array_equal(recolor(pixels, "rgb", "gray"), grey, strict=True)


def test_other_channel_counts_have_no_colour():
    with pytest.raises(UsageError, match="5 channels"):
        recolor(np.zeros((2, 2, 5), np.uint8), None, "rgb")
