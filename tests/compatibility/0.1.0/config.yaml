# Every option, in the spellings that 0.1.0 took.
version: 1
model: acme/small
revision: 1e5
device: cpu
dtype: float32
tensor-parallel-size: 2
block_size: 32
--num-blocks: 64
gpu-memory-utilization: .5
max-num-seqs: 8
max-num-batched-tokens: "256"
max-model-len: 512
enable-prefix-caching: no
eviction: lru
host-cache-gb: 1.5
enforce-eager: True
log-level: warning
ray-address: ~
name: no
workers:	3
routing: least-loaded
cpus-per-worker:
placement-timeout: 60
hang-timeout: 20
step-timeout: 30.5
drain-timeout: 0
internal-tls: on
served-model-name: "caf\u00e9 🦙"
chat-template: chat.jinja
host: 0.0.0.0
grpc-port: 0
http-port: 8080
api-key:
  - 0123
  - "!second"
shared-api-key: shared#1  # one, with no list
admin-key: 'boss'
tls-cert: chain.pem
tls-key: key.pem
max-queued-requests: 16
record-trace: trace.jsonl
