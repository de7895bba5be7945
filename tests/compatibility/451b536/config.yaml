# The options that this release added, in the spellings that it took.
version: 1
model: acme/small
kv-cache-dtype: fp8
quantization: fp8
model-impl: transformers
num-gpu-blocks-override: 64
max-model-len: 8K
disk-cache-dir: /var/cache/kv
disk-cache-gb: 2.5
speculation: off
enable-lora: yes
lora-modules: [sql=adapters/sql, chat=acme/chat-lora]
max-loras: 4
max-lora-rank: 32
lora-memory-gb: 1
min-workers: 2
max-workers: 6
workers: 3
scale-down-delay: 60
prefill-workers: 1
served-model-name: [small, tiny]
reasoning-parser: qwen3
tool-call-parser: hermes
enable-auto-tool-choice: true
trust-remote-code: false
port: 8080
admin-key: boss
allowed-model-dirs:
  - /models
ssl-certfile: chain.pem
ssl-keyfile: key.pem
gateways: 2
