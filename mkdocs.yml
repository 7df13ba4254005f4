site_name: parl-agents
site_description: Deep reinforcement learning on PaddlePaddle, fast on a CPU
site_dir: build/site
use_directory_urls: false  # The pages can then be opened from disk, though the search needs a server.
exclude_docs: "*.py"

# `make docs` is strict, so each of these warnings fails it.
validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The same anchors as GitHub's.

plugins:
  - meta
  - search:
      separator: '[\s\-,:=\[\]()"/]+|\.(?!\d)'  # So that `train` finds `pa.train(`.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [griffe_inherited_docstrings]  # An override without a docstring shows its base's.
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home:
      - Overview: index.md
      - install.md
  - Tutorials:
      - tutorials/atari.md
      - tutorials/mujoco.md
      - tutorials/own-environment.md
      - tutorials/own-algorithm.md
      - tutorials/cluster.md
      - tutorials/logs.md
  - Guides:
      - Training:
          - guides/training.md
          - guides/evaluation.md
          - guides/resuming.md
          - guides/troubleshooting.md
          - guides/optimizers.md
          - guides/replay.md
          - guides/exploration.md
          - guides/limits.md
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
      - Overview: algorithms/index.md
      - On-policy:
          - algorithms/ppo.md
          - algorithms/impala.md
          - algorithms/a2c.md
          - algorithms/a3c.md
          - algorithms/reinforce.md
      - Off-policy:
          - algorithms/sac.md
          - algorithms/oac.md
          - algorithms/td3.md
          - algorithms/ddpg.md
          - algorithms/dqn.md
      - Multi-agent:
          - algorithms/qmix.md
          - algorithms/maddpg.md
      - Offline:
          - algorithms/bc.md
          - algorithms/iql.md
          - algorithms/cql.md
      - Gradient-free:
          - algorithms/es.md
  - Results: results.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/formats.md
      - reference/architecture.md
      - Python API:
          - Overview: reference/api/index.md
          - reference/api/training.md
          - reference/api/core.md
          - reference/api/algorithms.md
          - reference/api/functions.md
          - reference/api/models.md
          - reference/api/agents.md
          - reference/api/data.md
          - reference/api/environments.md
          - reference/api/families.md
          - reference/api/compat.md
