site_name: parl-agents
site_description: Deep reinforcement learning on PaddlePaddle, fast on a CPU
site_dir: build/site
use_directory_urls: false  # The pages can then be opened from disk, too.
exclude_docs: "*.py"

# `make docs` is strict, so each of these warnings fails it.
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The same anchors as GitHub's.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]

nav:
  - Tutorials:
      - tutorials/own-environment.md
      - tutorials/logs.md
  - Guides:
      - Training:
          - guides/training.md
          - guides/evaluation.md
          - guides/resuming.md
          - guides/troubleshooting.md
          - guides/exploration.md
          - guides/limits.md
          - guides/replay.md
      - Environments:
          - guides/environments.md
          - guides/atari.md
          - guides/multi-task.md
          - guides/sets.md
      - Multi-agent learning:
          - guides/multi-agent.md
          - guides/joint.md
          - guides/self-play.md
      - Offline learning:
          - guides/datasets.md
          - guides/estimate.md
      - Experiments:
          - guides/presets.md
          - guides/studies.md
          - guides/compare.md
          - guides/trackers.md
          - guides/tools.md
          - guides/export.md
      - Scaling up:
          - guides/cluster.md
          - guides/data-parallel.md
      - Extending:
          - guides/models.md
          - guides/recurrent.md
          - guides/custom-algorithms.md
          - guides/families.md
      - Other libraries:
          - guides/sb3.md
          - guides/parl.md
  - Algorithms:
      - algorithms/index.md
      - algorithms/es.md
  - Results: results.md
  - Reference:
      - reference/settings.md
      - reference/architecture.md
