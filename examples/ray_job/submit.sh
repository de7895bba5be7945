#!/bin/sh
# Runs requests.jsonl on a Ray cluster that has warmfleet installed on its nodes.
#
#   RAY_API_SERVER_ADDRESS=http://HEAD:8265 examples/ray_job/submit.sh OUTPUT [OPTION]...
#
# OUTPUT is a URL, or an absolute path on the head. Submitting again finishes a job that was stopped.
set -eu
exec ray job submit --working-dir "$(dirname "$0")" -- warmfleet batch requests.jsonl "$@"
