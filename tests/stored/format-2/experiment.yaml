name: stored
cluster: {local: 2}
run: bash job.sh {{ method }} {{ size }}
sweep: {method: [good, flaky, large], size: [2]}
env: {NOTE: kept}
retries: 1
allow_failure: [gpu-out-of-memory]
metrics: {score: 'score=(\S+)'}
expect: {reference: paper.csv, tolerance: 5%, partial: true}
