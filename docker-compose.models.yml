# A second model behind the same API, with workers that scale alone; see docs/guides/docker.md.
#
#   docker compose -f docker-compose.yml -f docker-compose.models.yml up --detach --scale second-engine=2
#
# Each worker also answers to the name of the first model's service. So the API and Prometheus find it there, and the
# API learns from the worker itself which model it serves.

x-second-model: &second-model
  BATON_MODEL: ${SECOND_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
  BATON_REVISION: ${SECOND_REVISION:-}
  # In .env, these are the first model's. Empty counts as unset.
  BATON_MODEL_FOLDER: ""
  BATON_TOKENIZER: ""
  BATON_TOKENIZER_REVISION: ""
  BATON_CHAT_TEMPLATE: ""
  BATON_HF_OVERRIDES: ""
  BATON_LORA_MODULES: ""
  BATON_LORA_REGISTRY: ""
  BATON_MMPROJ: ""
  BATON_SPECULATIVE_MODEL: ""
  BATON_SPECULATIVE_REVISION: ""

services:
  api:
    environment:
      BATON_MODELS: >-
        [{"model": "${SECOND_MODEL:-sentence-transformers/all-MiniLM-L6-v2}", "revision": "${SECOND_REVISION:-}"}]
    depends_on: [second-preprocess, second-engine, second-detok]

  second-preprocess:
    extends: {file: docker-compose.yml, service: preprocess}
    environment: *second-model
    networks: {default: {aliases: [preprocess]}}

  second-engine:
    extends: {file: docker-compose.yml, service: engine}
    environment: *second-model
    networks: {default: {aliases: [engine]}}

  second-detok:
    extends: {file: docker-compose.yml, service: detok}
    environment: *second-model
    networks: {default: {aliases: [detok]}}
