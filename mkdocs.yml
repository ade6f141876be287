site_name: vmpool
site_description: Runs untrusted code in warm Firecracker microVMs or gVisor sandboxes
use_directory_urls: false

theme:
  name: material
  # The theme would otherwise load its fonts from another host.
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/reference_methods.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 90
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Start:
      - install.md
      - tutorial.md
  - Use:
      - running-code.md
      - batches.md
      - saving.md
      - templates.md
      - builds.md
      - network.md
      - mcp.md
      - e2b.md
      - frameworks.md
  - Operate:
      - production.md
      - operations.md
      - tenants.md
      - monitoring.md
      - audit.md
      - cluster.md
      - kubernetes.md
      - troubleshooting.md
  - Look up:
      - python.md
      - command-line.md
      - configuration.md
      - limits.md
      - glossary.md
  - Understand:
      - threat-model.md
      - architecture.md
      - benchmarks.md
      - agent-protocol.md
      - testing.md
