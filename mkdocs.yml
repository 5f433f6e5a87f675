site_name: shardmill
site_description: Turns raw data into training data
site_dir: out/site
# The pages then also open straight from a disk. Only the search needs a server.
use_directory_urls: false
strict: true
hooks: [docs/tools/site.py]
plugins: [search]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [docs/site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: /examples/*.md
nav:
  - Home: README.md
  - docs/tutorial.md
  - docs/concepts.md
  - docs/troubleshooting.md
  - Guides:
      - docs/guides/tables.md
      - docs/guides/recommendation.md
      - docs/guides/text-classification.md
      - docs/guides/language-models.md
      - docs/guides/images-and-audio.md
      - docs/guides/notebooks.md
      - docs/guides/many-configurations.md
      - docs/guides/several-hosts.md
      - docs/guides/serving.md
      - docs/guides/daily-builds.md
      - docs/guides/streams.md
      - docs/guides/cluster.md
      - docs/guides/tf-transform.md
      - examples/README.md
  - Reference:
      - docs/reference/recipe.md
      - docs/reference/sources.md
      - docs/reference/csv.md
      - docs/reference/sql.md
      - docs/reference/bigquery.md
      - docs/reference/streams.md
      - docs/reference/row-steps.md
      - docs/reference/ops.md
      - docs/reference/statistics.md
      - docs/reference/formats.md
      - docs/reference/commands.md
      - docs/reference/python.md
      - docs/reference/loader.md
      - docs/reference/export.md
      - docs/reference/datasets.md
      - docs/reference/report.md
      - docs/reference/object-storage.md
      - docs/reference/runners.md
      - docs/reference/beam.md
      - docs/reference/savers.md
      - docs/reference/dataset-format.md
  - The project:
      - docs/performance.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
