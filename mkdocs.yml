site_name: optax_biascorr
theme: readthedocs
strict: true
use_directory_urls: false  # so that the links work in a folder on disk
nav:
  - index.md
  - steps.md
  - microbatches.md
  - layers.md
  - finetuning.md
  - recipes.md
  - migrating.md
  - precision.md
  - muon.md
  - checkpoints.md
  - long-runs.md
  - sharding.md
  - stages.md
  - mathematics.md
  - performance.md
  - api.md
  - checkpoint-format.md
  - architecture.md
extra_css: [style.css]
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            show_symbol_type_heading: false
