# `make docs` copies the pages, and the files that they link to, into docs_dir.
site_name: dataserver
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # The site then opens from a disk too.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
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
      - docs/guides/image-text.md
      - docs/guides/language-model.md
      - docs/guides/several-gpus.md
      - docs/guides/slow.md
      - docs/guides/shared-daemon.md
  - Reference:
      - docs/reference/loader.md
      - docs/reference/transforms.md
      - docs/reference/torch.md
      - docs/reference/errors.md
      - Command-line options: docs/reference/commands.md
