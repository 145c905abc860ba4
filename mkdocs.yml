# `make docs` builds the manual into site/. The contents page lists the same pages, for readers of the plain Markdown.
site_name: Baton
site_description: An LLM inference server that never drops a request
use_directory_urls: false
theme:
  name: material
  font: false # so that the site asks no other host for anything
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Contents: README.md
  - Start:
      - start/first-five-minutes.md
      - start/install.md
      - start/choose-a-model.md
      - start/migrating.md
  - Guides:
      - guides/laptop.md
      - guides/chat.md
      - guides/pictures-and-speech.md
      - guides/rag.md
      - guides/coding-agents.md
      - guides/offline.md
      - guides/fine-tunes.md
      - guides/training.md
      - guides/team.md
      - guides/docker.md
      - guides/kubernetes.md
      - guides/several-gpus.md
      - guides/monitor.md
      - guides/tune.md
      - guides/upgrade.md
      - guides/troubleshoot.md
  - Reference:
      - reference/status.md
      - APIs:
          - reference/api.md
          - reference/dialects.md
          - reference/stored-responses.md
          - reference/ollama.md
          - reference/embeddings.md
          - reference/tools.md
          - reference/media.md
          - reference/python.md
      - Models:
          - reference/models.md
          - reference/prompts.md
          - reference/quantization.md
          - reference/gguf.md
          - reference/experts.md
          - reference/hybrids.md
          - reference/adapters.md
          - reference/speculation.md
      - The server:
          - reference/commands.md
          - reference/settings.md
          - reference/several-models.md
          - reference/access.md
          - reference/sharing.md
          - reference/metrics.md
          - reference/reliability.md
          - reference/cluster.md
          - reference/gpu.md
          - reference/performance.md
  - Developing:
      - develop/architecture.md
      - develop/extending.md
      - develop/testing.md
