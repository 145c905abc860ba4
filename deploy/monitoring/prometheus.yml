# Scrapes every replica, found through DNS as the services are scaled.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: api
    authorization: {credentials_file: /tmp/api-key}  # which docker-compose.yml writes
    dns_sd_configs: [{names: [api], type: A, port: 8000, refresh_interval: 5s}]
  - job_name: preprocess
    dns_sd_configs: [{names: [preprocess], type: A, port: 7101, refresh_interval: 5s}]
  - job_name: engine
    dns_sd_configs: [{names: [engine], type: A, port: 7201, refresh_interval: 5s}]
  - job_name: detok
    dns_sd_configs: [{names: [detok], type: A, port: 7301, refresh_interval: 5s}]
