"""Against a real S3 server, which checks signatures and conditions."""

import json
import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import obstore
import pytest

from dataserver_client import DataChangedError, DatasetError, Loader, UsageError
from support.daemon import Daemon, command, digest, digests
from support.object_server import KEY, SECRET
from support.remote import opened, served, upload
from support.shards import picture, write_shards


@pytest.fixture
def shards(minio, tmp_path):
    write_shards(tmp_path / "shards", [9, 1, 14])
    upload(minio, tmp_path / "shards", "shards")
    return tmp_path / "shards"


def test_shards_are_served_as_from_a_disk_however_they_are_named(shards):
    expected = served(shards)
    listed = [f"s3://data/shards/train-00{n}.tar" for n in range(3)]
    for path in ("shards", "shards/", "shards/train-{000..002}.tar", "*/train-00?.tar"):
        assert served(f"s3://data/{path}") == expected
    assert served(listed) == expected
    assert served("s3://data/shards", shuffle="blocks") == served(shards, shuffle="blocks")


def test_a_state_from_a_local_copy_resumes_on_the_bucket(shards):
    with Loader(shards, 4, shuffle=True) as local:
        batches = iter(local)
        next(batches)
        state, rest = local.state_dict(), [digest(batch) for batch in batches]
    remote = Loader("s3://data/shards", 4, shuffle=True)
    remote.load_state_dict(state)
    assert digests(remote) == rest


def test_a_folder_of_pictures_has_the_local_records_and_classes(minio, tmp_path):
    names = ["a/1.jpg", "a/z/2.jpg", "a b/50% é+#.jpg", "a-b/3.JPG", "a/no suffix", "b/x/y/4.jpg"]
    others = ["a/notes.txt", "a/.hidden.jpg", "loose.jpg", "__pycache__/5.jpg"]
    for number, name in enumerate(names + others):
        (tmp_path / "f" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "f" / name).write_bytes(picture(number))
    (tmp_path / "f/b/README").write_text("no picture")
    upload(minio, tmp_path / "f", "pictures")
    minio.put("pictures/empty", b"")
    minio.put("pictures2/c/0.jpg", picture(0))
    assert served("s3://data/pictures") == served(tmp_path / "f")
    with Loader("s3://data/pictures", 8) as loader:
        assert list(loader.classes) == ["a", "a b", "a-b", "b"]
        minio.put("pictures/c/0.jpg", picture(0))
        with Loader("s3://data/pictures", 8) as later:
            assert len(next(iter(later)).label) == len(names) + 1


def test_a_replaced_object_is_an_error_and_the_next_loader_sees_the_new_one(minio, tmp_path):
    def put(value):
        np.save(tmp_path / "a.npy", np.full((64, 1000), value, np.uint8))
        minio.put("a.npy", (tmp_path / "a.npy").read_bytes())

    put(1)
    with Loader("s3://data/a.npy", 4, shuffle=True, prefetch=1) as loader:
        batches = iter(loader)
        next(batches)
        put(2)
        with pytest.raises(DataChangedError, match=r"s3://data/a\.npy was"):
            for batch in batches:
                assert (batch.data == 1).all()
        with Loader("s3://data/a.npy", 64) as later:
            assert (next(iter(later)).data == 2).all()


def test_each_loader_uses_its_own_keys_and_mistakes_are_named(shards):
    def refusal(url):
        with pytest.raises(DatasetError) as raised:
            served(url)
        return str(raised.value)

    with Loader("s3://data/shards", 4) as first:
        next(iter(first))
        assert "the bucket s3://absent does not exist" in refusal("s3://absent/shards")
        assert "train-003.tar does not exist" in refusal("s3://data/shards/train-{000..003}.tar")
        assert "does not exist" in refusal("s3://data/absent")
        os.environ["AWS_SECRET_ACCESS_KEY"] = "mistyped-secret"
        message = refusal("s3://data/shards")
        assert "SignatureDoesNotMatch" in message and "AWS_SECRET_ACCESS_KEY" in message
        assert "mistyped" not in message and KEY not in message
        del os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["AWS_ACCESS_KEY_ID"]
        assert "No credentials were found" in refusal("s3://data/shards")
        assert len(list(first)) >= 5


def test_a_profile_gives_the_keys_and_the_endpoint(shards):
    endpoint = os.environ.pop("AWS_ENDPOINT_URL")
    del os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["AWS_ACCESS_KEY_ID"]
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[default]\nendpoint_url = {endpoint}\n[profile lab]\nendpoint_url = {endpoint}\n"
    )
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    assert served("s3://data/shards", storage_env={"AWS_PROFILE": "lab"}) == served(shards)
    os.environ["AWS_PROFILE"] = "lba"
    with pytest.raises(DatasetError, match=r"profile \(lba\) could not be found"):
        served("s3://data/shards")


def test_credentials_that_end_are_renewed(shards, tmp_path):
    del os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["AWS_ACCESS_KEY_ID"]
    ends = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    answer = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": ends}
    (tmp_path / "login.py").write_text(f"print({json.dumps(answer)!r})")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[default]\ncredential_process = {sys.executable} {tmp_path}/login.py\n"
    )
    store, stored = opened("s3://data/shards/train-000.tar")
    assert store.content(stored) == (shards / "train-000.tar").read_bytes()
    provide = next(iter(store._by_root.values()))._login.provider
    (tmp_path / "login.py").write_text(f"print({json.dumps({**answer, 'AccessKeyId': 'new'})!r})")
    assert provide()["access_key_id"] == KEY
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", lambda: datetime.fromisoformat(ends).timestamp() - 600)
        assert provide()["access_key_id"] == "new"


def test_presigned_urls_work_and_show_nowhere(minio, shards, own_cache, tmp_path):
    urls = obstore.sign(minio, "GET", [f"shards/train-00{n}.tar" for n in range(3)], timedelta(1))
    wrong = urls[0][:-8] + "0" * 8
    config = tmp_path / "serve.toml"
    config.write_text(
        f'disk_cache = "1GB"\n[datasets.good]\npath = {json.dumps(urls)}\n'
        f'[datasets.bad]\npath = "{wrong}"\n'
        f'[datasets.keys]\npath = "s3://data/shards"\nstorage_env.AWS_ACCESS_KEY_ID = "{KEY}"\n'
        f'storage_env.AWS_SECRET_ACCESS_KEY = "{SECRET}"\n'
    )
    with Daemon(config) as daemon:
        loader = daemon.loader("good", 8, shuffle=True)
        shown = [repr(loader), loader.state_dict(), loader.stats()]
        assert digests(loader) == digests(daemon.loader("keys", 8, shuffle=True))
        assert digests(daemon.loader("good", 8, shuffle=True)) == served(shards)[1]
        with pytest.raises(DatasetError, match="denied") as denied:
            digests(daemon.loader("bad", 8))
        with pytest.raises(UsageError, match="unknown dataset") as unknown:
            digests(daemon.loader(urls[0], 8))
        shown += [denied.value.args, unknown.value.args, daemon.status(), daemon.log]
    inspected = command("inspect", urls[0], "--json")
    assert json.loads(inspected.stdout)["records"] == 9
    files = [path for path in own_cache.parent.rglob("*") if path.is_file()]
    assert any(own_cache in path.parents for path in files)
    text = repr([*shown, inspected.stdout, inspected.stderr, *((x, x.read_bytes()) for x in files)])
    assert not [word for word in (KEY, SECRET, "X-Amz", urls[0][-20:]) if word in text]
