# Build with: bash scripts/docs.sh
site_name: msrl
strict: true
use_directory_urls: false
theme: readthedocs
hooks: [scripts/manual.py]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [{toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, members_order: source, heading_level: 3}
nav:
  - README.md
  - docs/walkthrough.md
  - Guides:
      - docs/agents.md
      - docs/environments.md
      - docs/diagnostics.md
      - docs/algorithms.md
      - docs/memory-and-goals.md
      - docs/several-agents.md
      - docs/datasets.md
      - docs/sweeps.md
      - docs/callbacks.md
      - docs/devices.md
      - docs/cuda.md
      - docs/writing-an-environment.md
      - docs/writing-a-trainer.md
      - docs/migrating.md
  - Reference:
      - docs/cli.md
      - docs/configuration.md
      - docs/reference/settings.md
      - docs/reference/api.md
      - docs/checkpoints.md
      - docs/engine.md
      - docs/reference/operators.md
      - docs/benchmarks.md
      - docs/results.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/compiler.md
      - docs/translator.md
      - docs/contributing.md
