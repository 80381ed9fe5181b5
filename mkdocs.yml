site_name: toolaware
site_description: Tools for your chat backend, safely.
use_directory_urls: false  # so that site/index.html works without a server

theme:
  name: material
  font: false  # the site loads nothing from another host
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [site.css]
hooks: [.ci/docs_hook.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            show_labels: false
            members_order: source
            filters: ["!^(_|model_config$)"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 100
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # for **options

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the same anchors as GitHub

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - moving-in.md
      - tools.md
      - approvals.md
      - conversations.md
      - examples.md
  - Build:
      - trust.md
      - models.md
      - mcp.md
      - built-in-tools.md
      - turns.md
      - prompts.md
      - redaction.md
      - testing.md
  - Run:
      - http.md
      - deployment.md
      - audit.md
      - troubleshooting.md
  - Look up:
      - api.md
      - configuration.md
      - cli.md
      - glossary.md
  - Understand:
      - security.md
      - architecture.md
      - performance.md
      - comparison.md
