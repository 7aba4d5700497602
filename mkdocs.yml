site_name: bench-runner
use_directory_urls: false  # so that pages open without a server. Search needs one: `mkdocs serve`
exclude_docs: |
  generate.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host.
extra_css: [site.css]
plugins: [search]
markdown_extensions:
  - toc: {permalink: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Start:
      - start/install.md
      - start/quickstart.md
      - start/concepts.md
  - Guides:
      - Profiling: guides/profiling.md
      - Your script: guides/scripts.md
      - Sweeps: guides/sweeps.md
      - Models: guides/models.md
      - Speed-ups: guides/speedups.md
      - Real calls: guides/replay.md
      - Tuning: guides/tuning.md
      - Training: guides/training.md
      - Generation: guides/generation.md
      - Runtimes and int8: guides/runtimes.md
      - Memory: guides/memory.md
      - Exports: guides/export.md
      - Results: guides/results.md
      - Papers: guides/papers.md
      - Reproducing: guides/reproducing.md
      - Pruning: guides/pruning.md
      - Regressions: guides/regressions.md
      - Hugging Face: guides/hugging-face.md
      - Separation: guides/separation.md
      - Data loading: guides/data.md
      - SLURM: guides/slurm.md
      - Python: guides/python.md
      - Plug-ins: guides/plugins.md
      - Migrating: guides/migrating.md
      - guides/troubleshooting.md
  - Methods:
      - methods/timing.md
      - methods/pairing.md
      - methods/verification.md
      - methods/memory.md
      - methods/profiling.md
      - methods/runtimes.md
      - Search: methods/search.md
      - methods/training.md
      - methods/signatures.md
      - methods/figures.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/columns.md
      - reference/python.md
      - reference/statuses.md
      - reference/findings.md
      - reference/files.md
      - reference/data.md
      - reference/plugins.md
