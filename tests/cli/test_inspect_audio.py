"""`inspect` tells the sample rates and channels of audio."""

import json

import numpy as np

from dataserver.cli.description import _field, description_of
from dataserver_client import DatasetSpec
from support.reading import opened
from support.sounds import encoded, sound


def test_the_description_of_audio_is_plain_data():
    files = [encoded(sound(99), 8000), encoded(sound(99, 2), 16000)]
    settings = {"arrays": {"audio": files, "label": np.arange(2)}, "kinds": {"audio": "audio"}}
    with opened(None, **settings) as dataset:
        described = json.loads(json.dumps(description_of(DatasetSpec(**settings), dataset)))
    assert "8000 or 16000 Hz, 1 or 2 channel(s)" in _field(described["fields"][0])
