site_name: toolaware
site_description: Tools for your chat backend, safely.
use_directory_urls: false  # so that site/index.html works without a server

theme:
  name: material
  font: false  # the site loads nothing from another host
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [site.css]
hooks: [.ci/docs_hook.py]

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
      - examples.md
      - glossary.md
  - Guides:
      - tools.md
      - built-in-tools.md
      - mcp.md
      - approvals.md
      - trust.md
      - conversations.md
      - prompts.md
      - redaction.md
      - models.md
      - http.md
      - deployment.md
      - audit.md
      - testing.md
  - Reference:
      - api.md
      - turns.md
      - configuration.md
      - cli.md
      - troubleshooting.md
  - Explanation:
      - architecture.md
      - security.md
      - performance.md
      - comparison.md
