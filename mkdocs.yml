site_name: jaxols
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  links:
    anchors: warn
  nav:
    omitted_files: warn
nav:
  - index.md
  - Guides:
      - fitting.md
      - inference.md
      - windows.md
      - tables.md
      - command-line.md
      - derivatives.md
      - accelerators.md
      - translating.md
  - accuracy.md
  - benchmarks.md
  - limits.md
  - reference.md
  - architecture.md
