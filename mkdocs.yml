site_name: AttentionGrid
site_description: Fast attention mechanisms for C++, PyTorch and JAX
use_directory_urls: false # The pages also open straight from the disk.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/mkdocs_hooks.py]
watch: [python, README.md, CHANGELOG.md]

theme:
  name: material
  font: false # A page fetches nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # The sources are read, and nothing is imported.
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: [forward, __call__, add, kernel] # Those of bases that are not public.
            line_length: 10000 # style.css wraps signatures, which then take few lines.
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorial:
      - tutorial_speed_up.md
      - tutorial_mechanism.md
      - tutorial_long.md
  - Guides:
      - Basics:
          - attention.md
          - layers.md
          - models.md
          - paged.md
          - int8.md
          - precision.md
          - plans.md
          - limits.md
      - Existing models:
          - swap.md
          - transformers.md
          - decoders.md
          - model_families.md
          - flash_attn.md
          - migrating.md
      - Mechanisms:
          - Overview: mechanisms.md
          - linear.md
          - latent.md
          - top_k.md
          - neighborhood.md
          - landmark.md
          - hierarchical.md
          - colt5.md
          - aft.md
          - new_pattern.md
      - Training:
          - blockwise.md
          - distributed.md
          - derivatives.md
      - Platforms:
          - pytorch.md
          - jax.md
          - cpp.md
          - cuda.md
      - Measurements:
          - speed.md
          - benchmark.md
          - check.md
  - Reference:
      - reference/attention.md
      - reference/patterns.md
      - reference/ops.md
      - reference/layers.md
      - reference/caches.md
      - reference/models.md
      - reference/switching.md
      - reference/utils.md
      - reference/distributed.md
      - reference/jax.md
      - reference/integrations.md
      - reference/machine.md
  - Contributing:
      - architecture.md
      - development.md
      - new_op.md
      - hopper.md
  - Changes: CHANGELOG.md
