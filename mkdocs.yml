# `mkdocs serve` shows the manual, and `mkdocs build` writes it to target/site. The site loads nothing from other hosts.
site_name: lastbit
site_dir: target/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/site_links.py]
plugins:
  - search:
      # Chinese has no spaces, so each of its characters is a word.
      separator: '[\s\-，。：；、（）]+|(?=[\u4e00-\u9fff])|(?<=[\u4e00-\u9fff])'
extra_css: [site.css]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - tutorial.zh-CN.md
  - Kernels:
      - audit.md
      - calls.md
      - hunting.md
      - triton.md
      - quantised.md
      - wrong-gradient.md
      - match-pytorch.md
      - explaining.md
  - Case files:
      - sweeps.md
      - fair-case.md
      - saved-tensors.md
      - paddle.md
      - ascend.md
      - operators.md
      - grading.md
  - Models:
      - models.md
      - parallel.md
      - watch.md
      - invariance.md
  - Reference:
      - verdicts.md
      - reference/api.md
      - reference/cli.md
      - rules-and-formats.md
      - ops.md
      - devices.md
      - kernels.md
      - glossary.md
      - method.md
      - benchmarks.md
