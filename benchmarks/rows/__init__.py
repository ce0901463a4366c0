"""Every row, by group. A group's trials take turns, round after round."""

from benchmarks.rows import (
    annotations,
    audio,
    cloud,
    cold,
    columns,
    datums,
    disks,
    drop_in,
    engine,
    gpu_route,
    lists,
    photos,
    recipes,
    scale,
    shards,
    trainer,
    video,
)

GROUPS = {
    "photos": photos.ROWS,
    "drop-in": drop_in.ROWS,
    "recipes": recipes.ROWS,
    "gpu-route": gpu_route.ROWS,
    "columns": columns.ROWS,
    "annotations": annotations.ROWS,
    "shards": shards.ROWS,
    "flac": audio.ROWS,
    "video": video.ROWS,
    "cloud": cloud.ROWS,
    "datums": datums.ROWS,
    "lists": lists.ROWS,
    "scale": scale.ROWS,
    "trainer": trainer.ROWS,
    "engine": engine.ROWS,
    "cold": cold.ROWS,
    "disks": disks.ROWS,
}
SCRIPTS = ("planning", "stripes")
