site_name: bikesched
site_description: An asyncio job scheduler with durable steps that needs nothing but PostgreSQL
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: __pycache__/
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - getting-started.md
  - Writing jobs:
      - jobs.md
      - steps.md
      - blocking.md
      - sagas.md
      - retrying.md
      - children.md
      - long-lived.md
      - streams.md
      - agents.md
      - recurring.md
      - limits.md
      - fairness.md
      - changing-handlers.md
      - patterns.md
  - In an application:
      - applications.md
      - django.md
      - transactions.md
      - testing.md
      - observability.md
      - coming-from.md
  - Running it:
      - configuration.md
      - secrets.md
      - admin.md
      - ui.md
      - cli.md
      - operations.md
      - guarantees.md
  - Reference:
      - reference.md
      - architecture.md
      - benchmarks.md
      - changelog.md
