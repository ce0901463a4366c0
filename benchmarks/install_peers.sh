#!/bin/sh
# Installs the loaders that `python -m benchmarks` compares with, each in a folder of its own.
# Usage: install_peers.sh [torch] [caffe] [ffcv]     (all three by default; about 8 GB)
set -eu

peers=${DATASERVER_BENCH_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/dataserver-bench/peers}
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
torch_pins="torch==2.14.1 torchvision==0.29.1"

# With DALI and the other peers' libraries, and with what dataserver needs, since its drop-in DataLoader runs here too.
torch() {
    "$python" -m venv "$peers/torch"
    "$python" -c 'import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"], sep="\n")' \
        "$checkout/pyproject.toml" >"$peers/torch/requirements.txt"
    "$peers/torch/bin/pip" install -q $torch_pins av datasets nvidia-dali-cuda130 soundfile timm webdataset \
        -r "$peers/torch/requirements.txt"
}

# The package links against OpenCV 4.2 without asking for it, and the two cannot be solved together.
caffe() {
    command -v micromamba >/dev/null || { echo "Caffe needs micromamba on the PATH" >&2; exit 1; }
    micromamba create -q -y -p "$peers/caffe" -c conda-forge caffe
    micromamba install -q -y -p "$peers/caffe" -c conda-forge --no-deps libopencv=4.2.0
    "$peers/caffe/bin/python" -c 'import caffe'
}

ffcv() {
    if ! pkg-config --exists opencv4 libturbojpeg 2>/dev/null; then
        sudo=$([ "$(id -u)" = 0 ] || echo sudo)
        $sudo apt-get update -q
        $sudo apt-get install -q -y --no-install-recommends \
            g++ libopencv-dev libturbojpeg0-dev pkg-config
    fi
    "$python" -m venv "$peers/ffcv"
    "$peers/ffcv/bin/pip" install -q $torch_pins ffcv numba opencv-python-headless
    "$peers/ffcv/bin/python" -c 'import ffcv'
}

[ $# -gt 0 ] || set -- torch caffe ffcv
mkdir -p "$peers"
for peer; do
    case $peer in
    torch | caffe | ffcv) "$peer" ;;
    *) echo "no peer is called $peer; choose from torch, caffe and ffcv" >&2; exit 2 ;;
    esac
    echo "$peer is in $peers/$peer"
done
