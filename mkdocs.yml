# Zensical builds the site from this. `make docs` first copies the pages into docs_dir.
site_name: dataserver
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # The site then opens from a disk too.

theme:
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., client]
          options:
            filters: ["!^_", "^__len__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Guides:
      - docs/guides/imagenet.md
      - docs/guides/from-torch.md
      - docs/guides/from-timm.md
      - docs/guides/from-hugging-face.md
      - docs/guides/from-dali.md
      - docs/guides/detection.md
      - docs/guides/image-text.md
      - docs/guides/language-model.md
      - docs/guides/audio-video.md
      - docs/guides/several-gpus.md
      - docs/guides/slow.md
      - docs/guides/shared-daemon.md
  - The Loader:
      - docs/loader.md
      - docs/order.md
      - docs/resuming.md
      - docs/unequal-sizes.md
      - docs/memory.md
      - docs/python.md
      - docs/ptychography.md
  - PyTorch:
      - docs/torch.md
      - docs/torch-routes.md
      - docs/frameworks.md
  - Transforms:
      - docs/transforms.md
      - docs/augmentations.md
      - docs/detection.md
  - Data:
      - docs/formats.md
      - docs/folders.md
      - docs/lists.md
      - docs/annotations.md
      - docs/shards.md
      - docs/tables.md
      - docs/tokens.md
      - docs/arrays.md
      - docs/databases.md
      - docs/caffe.md
      - docs/images.md
      - docs/audio.md
      - docs/video.md
      - docs/combining.md
      - docs/cloud.md
  - GPUs:
      - docs/device.md
      - docs/gpu-decoding.md
  - Operating:
      - docs/commands.md
      - docs/operations.md
      - docs/deploy.md
      - docs/faults.md
      - docs/performance.md
  - Reference:
      - docs/reference/loader.md
      - docs/reference/transforms.md
      - docs/reference/torch.md
      - docs/reference/errors.md
      - Command-line options: docs/reference/commands.md
      - docs/glossary.md
  - For maintainers:
      - docs/architecture.md
      - docs/protocol.md
      - docs/native.md
      - CONTRIBUTING.md
